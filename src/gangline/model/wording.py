"""The causes of a refusal that carry counts, and the sentence that each becomes."""

from msgspec import Struct

_SHOWN = 8
_MIN_RESOURCES = "the gang needs room for all of its minResources"


def span(seconds: float) -> str:
    """This spells a duration as users write one, such as 1d12h or 90s."""
    left, parts = round(seconds), []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        number, left = divmod(left, size)
        parts += [f"{number}{unit}"] if number else []
    return "".join(parts) or "0s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class NoFit(Struct, frozen=True, gc=False):
    """No node takes the next pod of a gang."""

    nodes: tuple[tuple[int, str], ...]  # how many nodes each obstacle rules out, and its words
    needed: int = 1  # how many pods must start together
    fitted: int = 0  # how many of those do fit
    ever: bool = False  # the pod would not fit even on an empty node
    named: bool = False  # the job's other pods may fare better
    cut_short: bool = False  # the search ran out of work, so a placement may exist
    pieces: bool = False  # the counts include pieces of minResources, which are no pods


class TooLarge(Struct, frozen=True, gc=False):
    """The gang's nodes would hold too few of its pods even if they were empty."""

    needed: int
    held: int  # how many pods like the sample they would hold
    pieces: bool = False


Cause = str | NoFit | TooLarge


def sentence(cause: Cause, pod: str, notes: tuple[str, ...]) -> str:
    """`pod` names the pod that the sentence takes as its example."""
    if isinstance(cause, NoFit):
        cause = _no_fit(cause, pod)
    elif isinstance(cause, TooLarge) and cause.pieces:
        cause = when_empty(cause.needed, "its nodes hold less", pieces=True)
    elif isinstance(cause, TooLarge):
        cause = when_empty(cause.needed, f"its nodes hold only {cause.held} like {pod}")
    return "; ".join((cause, *notes))


def when_empty(needed: int, shortfall: str, pieces: bool = False) -> str:
    need = _MIN_RESOURCES if pieces else f"the gang needs {count(needed, 'pod')} together"
    return f"{need}, but even when empty {shortfall}"


def _no_fit(cause: NoFit, pod: str) -> str:
    nodes = cause.nodes
    if len(nodes) > _SHOWN:
        nodes = (sum(n for n, _ in nodes[:-_SHOWN]), "ruled out otherwise"), *nodes[-_SHOWN:]
    if cause.ever:
        lead = f"no node can ever hold pod {pod}"
    elif cause.pieces:
        lead = f"{_MIN_RESOURCES}; for {pod}"
    elif cause.needed > 1:
        lead = f"the gang needs {cause.needed} pods together and {cause.fitted} fit; for {pod}"
    else:
        lead = f"no node fits pod {pod}" if cause.named else "no node fits"
    text = "; ".join(f"{count(number, 'node')} {words}" for number, words in nodes)
    text = f"{lead}: {text}" if nodes else "the cluster has no nodes"
    if cause.cut_short:
        return f"no placement was found in the time allowed; in the best try, {text}"
    return text
