"""Counts the pods that each card fails, and tells the engine of the cards that keep doing so."""

from collections.abc import Hashable, Iterable

from gangline.formats import kinds
from gangline.model.api import Lane
from gangline.model.cards import FailingCards
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task

_FAILURES = 3
_WINDOW_SECONDS = 600.0


class CardFailures:
    """A card is failing until ten minutes pass in which it fails no pod."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # By node and card: the attempts that failed, up to the number that matters, and the last.
        self._attempts: dict[tuple[str, str], set[Hashable]] = {}
        self._last: dict[tuple[str, str], float] = {}

    def note(self, node: str, cards: Iterable[str], attempt: Hashable) -> None:
        """One attempt counts once, however often it is seen."""
        context = self._context
        for card in sorted(set(cards)):
            if (node, card) not in self._attempts:
                context.tasks.start(self._forget(node, card), Lane.OBJECT)
            attempts = self._attempts.setdefault((node, card), set())
            if attempt in attempts:
                continue
            self._last[node, card] = context.tasks.now
            if len(attempts) < _FAILURES:
                attempts.add(attempt)
                if len(attempts) == _FAILURES:
                    self._warn(node, card)
                    self._publish(node)

    def _forget(self, node: str, card: str) -> Task[None]:
        tasks = self._context.tasks
        while (left := self._last[node, card] + _WINDOW_SECONDS - tasks.now) > 0.001:
            yield tasks.sleep(left)
        del self._last[node, card]
        if len(self._attempts.pop((node, card))) == _FAILURES:
            self._publish(node)

    def _publish(self, node: str) -> None:
        ids = frozenset(
            card
            for (on, card), attempts in self._attempts.items()
            if on == node and len(attempts) == _FAILURES
        )
        if ids:
            self._context.engine.put(FailingCards(node, ids), node)
        else:
            self._context.engine.remove(FailingCards, node)

    def _warn(self, node: str, card: str) -> None:
        text = f"card {card} has failed {_FAILURES} times, so it is chosen last for now"
        self._context.log.warning(text, node=node)
        if cached := self._context.store.cached(kinds.NODE, node):
            self._context.event(kinds.NODE, node, cached.uid, "CardKeepsFailing", text, True)
