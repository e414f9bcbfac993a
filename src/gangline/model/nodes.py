"""Nodes, and the network domains that group them."""

from msgspec import Struct

from gangline.model.cards import NO_CARDS, NodeCards
from gangline.model.custom import Marks
from gangline.model.quantity import Resources
from gangline.model.selectors import Labels, Selector, Taint


class Node(Struct, frozen=True, gc=False):
    key: str
    allocatable: Resources
    labels: Labels = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    ready: bool = True
    cards: NodeCards = NO_CARDS
    created: float = 0.0
    features: tuple[str, ...] = ()  # that its kubelet declares
    conditions: tuple[str, ...] = ()  # each as Type=Status, which no heartbeat changes
    marks: Marks | None = None  # for policies in Python


class HyperNode(Struct, frozen=True, gc=False):
    """A network domain. A lower tier is tighter."""

    key: str
    tier: int
    tier_name: str = ""
    children: tuple[str, ...] = ()
    node_names: tuple[str, ...] = ()
    node_patterns: tuple[str, ...] = ()
    node_selectors: tuple[Selector, ...] = ()
    problem: str = ""


class Topology(Struct, frozen=True, gc=False):
    """A wish to stay within one domain. Only a hard one is held to its highest tier."""

    hard: bool = True
    tier: int | None = None
    tier_name: str = ""
