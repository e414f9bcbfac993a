"""What the scores of accelerators need to know of a pod."""

from msgspec import Struct

from gangline.model.cards import WHOLE, Card, CardFilter, CardRequest, Load


class CardDemand(Struct, frozen=True, cache_hash=True):
    """A demand is a pod's size and the cards that suit it. With no request, they are whole."""

    cpu: int
    memory: int
    count: int = 0
    request: CardRequest | None = None
    filter: CardFilter = CardFilter()
    plain: bool = True

    def part_of(self, card: Card | None) -> int:
        """Thousandths of each card, where None is a card that is not shared."""
        return card.part(Load(1, *self.request.on(card))) if card and self.request else WHOLE

    def suits(self, card: Card | None) -> bool:
        if card is None:
            return self.plain
        memory_mib = self.request.memory_mib if self.request else 0
        return self.filter.admits_type(card) and memory_mib <= card.memory_mib


def rough(amount: int) -> int:
    """Rounded to two binary digits, so that amounts that are nearly alike count as one."""
    shift = max(amount.bit_length() - 2, 0)
    return (amount + (1 << shift >> 1)) >> shift << shift
