"""A web service that has a say in where pods go, and what it has said."""

from collections.abc import Mapping

from msgspec import Struct

from gangline.model.pods import Pod, Shape


class Extender(Struct, frozen=True, kw_only=True):
    """An empty verb is not called."""

    url: str
    timeout_seconds: float = 1.0
    ignorable: bool = False
    resources: frozenset[str] = frozenset()  # it is asked only about pods that name one, if any
    predicate: str = ""
    prioritize: str = ""
    enqueueable: str = ""

    def may_judge(self, pod: Pod) -> bool:
        """A shape does not keep the names by which shares of cards were asked for."""
        if pod.placeholder or not (self.predicate or self.prioritize):
            return False
        named = not self.resources or not self.resources.isdisjoint(pod.shape.requests)
        return named or pod.shape.cards is not None


class Verdict(Struct, frozen=True, cache_hash=True, weakref=True):
    """This is what it said of the nodes for one pod. A text follows a count: "3 nodes <text>"."""

    passed: frozenset[str] = frozenset()
    refused: tuple[tuple[str, frozenset[str]], ...] = ()  # by text
    others: str = ""  # why the remaining nodes are closed; without it they are open
    scores: tuple[tuple[str, float], ...] = ()


class Answers(Struct, frozen=True):
    """These are the answers about one job, under its key. One pod speaks for those like it."""

    verdicts: Mapping[tuple[Shape, str], Verdict] = {}  # by shape and task
    refusal: str = ""  # why the job may not start at all
