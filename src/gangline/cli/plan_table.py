"""A plan as tables, one row for each job."""

from collections import Counter
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gangline.formats.documents import printable
from gangline.model.wording import count
from gangline.offline.plan import Binding, Plan
from gangline.offline.windows import Window

_NAMED = 6


def terminal() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


def show(plan: Plan) -> None:
    console = terminal()
    starting: dict[str, list[Binding]] = {}
    for binding in plan.bindings:
        starting.setdefault(binding.job, []).append(binding)
    evicted: dict[tuple[str, str], list[str]] = {}
    moved = {move.pod for move in plan.moves}
    for eviction in (each for each in plan.evictions if each.pod not in moved):
        evicted.setdefault((eviction.beneficiary, eviction.why), []).append(eviction.pod)
    waiting = Counter((pod.job, pod.reason.value, pod.message) for pod in plan.pending)
    rows = ((job, str(len(pods)), _places(pods)) for job, pods in starting.items())
    _table(console, "green", ("Starts", "Pods", "Where"), rows)
    rows = ((_some(pods), job, why) for (job, why), pods in evicted.items())
    _table(console, "red", ("Evicted", "For", "Why"), rows)
    moves = ((move.pod, move.origin, move.to, move.beneficiary) for move in plan.moves)
    _table(console, "blue", ("Moved", "From", "To", "For"), moves)
    waits = ((job, str(pods), reason, text) for (job, reason, text), pods in waiting.items())
    _table(console, "yellow", ("Waits", "Pods", "Reason", "Detail"), waits)
    _table(console, "cyan", ("Node", "Card", "Shares", "Memory (MiB)", "Cores"), _fills(plan))
    show_windows(console, plan.windows)
    for note in plan.notes:
        console.print(Text(f"Note: {printable(note)}", "dim"))
    moving = f" ({len(moved)} to move)" if moved else ""
    console.print(
        f"{count(len(plan.bindings), 'pod')} to bind, {len(plan.evictions)} to evict{moving}, "
        f"{len(plan.pending)} waiting."
    )


def show_windows(console: Console, windows: list[Window]) -> None:
    rows = ((w.name, w.state, w.start, w.end or "-", w.use, _some(w.nodes) or "-") for w in windows)
    _table(console, "blue", ("Window", "State", "Start", "End", "For", "Nodes"), rows)
    hits = (
        (w.name, hit.job, hit.queue or "-", str(len(hit.pods)), hit.ends or "unknown", hit.fate)
        for w in windows
        for hit in w.hits
    )
    _table(console, "magenta", ("Window", "Hits", "Queue", "Pods", "Ends", "Outcome"), hits)
    for window in windows:
        for problem in window.problems:
            console.print(Text(printable(f"Note: window {window.name}: {problem}"), "dim"))


def _table(
    console: Console, colour: str, headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, header_style=f"bold {colour}", show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", justify="right" if heading == "Pods" else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        console.print(table, "")


def _places(bindings: list[Binding]) -> str:
    nodes = Counter(binding.node for binding in bindings)
    text = _some([node if pods == 1 else f"{node} x{pods}" for node, pods in nodes.items()])
    devices = list(dict.fromkeys(device["id"] for b in bindings for device in b.devices))
    return f"{text} ({_some(devices)})" if devices else text


def _fills(plan: Plan) -> Iterable[tuple[str, ...]]:
    """The cards of the nodes on which pods get shares."""
    nodes = {binding.node for binding in plan.bindings if binding.devices}
    for card in plan.cards:
        if card.node in nodes:
            memory = _gauge(card.memory_mib, card.total_memory_mib)
            yield card.node, card.id, str(card.shares), memory, _gauge(card.cores, card.total_cores)


def _gauge(used: int, total: int) -> str:
    filled = min(-(-10 * used // max(total, 1)), 10)
    return f"[{'#' * filled:.<10}] {used} of {total}"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
