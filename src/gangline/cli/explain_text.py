"""An explanation for people."""

from collections.abc import Iterable
from datetime import datetime

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gangline.formats import wire
from gangline.formats.documents import printable
from gangline.model.api import Json
from gangline.model.quantity import base_of, in_bytes, say
from gangline.model.reasons import Reason
from gangline.model.wording import count
from gangline.offline.explain.explanation import Explanation, Funnel, Quota, State

_PLACES = 32
# The reasons that usually pass as other pods end.
_PASSING = (Reason.NO_ROOM, Reason.QUEUE_QUOTA, Reason.QUEUE_ORDER, Reason.NAMESPACE_QUOTA)
_HEADLINES = {
    State.RUNNING: ("is running", "green"),
    State.STARTING: ("can start now", "green"),
    State.WAITING: ("is waiting", "yellow"),
    State.ADMITTED: ("is admitted to its queue, and has no pods for Gangline yet", "yellow"),
    State.FINISHED: ("has finished", "default"),
}


def show(result: Explanation, now: float) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120

    def section(title: str, rows: Iterable[Iterable[object]], *headings: str) -> None:
        table = Table(*headings, box=None, show_header=bool(headings), header_style="dim")
        for row in rows:
            table.add_row(*(Text(printable(str(cell)), overflow="fold") for cell in row))
        if table.row_count:
            console.print(Text(f"\n{printable(title)}", "bold"), Padding.indent(table, 1), sep="\n")

    words, colour = _HEADLINES[result.state]
    why = f"{', but other pods wait' * bool(result.places)}: {result.message} ({result.reason})"
    headline = (printable(result.job), "bold"), " ", (words, f"bold {colour}")
    console.print(Text.assemble(*headline, printable(why) if result.reason else ""), soft_wrap=True)
    console.print(Text(printable(_summary(result))))
    if result.expected_start or result.reason in _PASSING:
        section("Expected start", [[_start(result.expected_start, now)]])
    tried = [
        (f"{i}.", each.text + f" (evicts {count(each.evictions, 'pod')})" * bool(each.evictions))
        for i, each in enumerate(result.suggestions, 1)
    ]
    goal = "start the others" if result.places else "make it run"
    section(f"Any one of these would {goal}", tried)
    places = [(p.pod, p.node, ", ".join(map(_device, p.devices))) for p in result.places[:_PLACES]]
    within = f", within {result.domain}" if result.domain else ""
    section(f"Where{within}", [*places, *_more(len(result.places) - _PLACES)])
    if hold := result.hold:
        amounts = ", ".join(say(name, units * 1000) for name, units in hold.resources.items())
        where = f" on {count(len(hold.nodes), 'node')}, until {hold.until}" if hold.nodes else ""
        section(f"{'Held' if hold.nodes else 'Also needed'} for pods to come", [[amounts + where]])
    evicted = [(each.pod, each.why) for each in result.evictions[:_PLACES]]
    section("Evicted for it", [*evicted, *_more(len(result.evictions) - _PLACES)])
    section("Reclaim", ([line] for line in result.reclaim))
    section("Preemption", ([line] for line in result.preempt))
    if scattered := result.in_the_way:
        blockers = [
            (
                e.pod,
                f"on {e.node}",
                f"fits on {e.to}" if e.to else "",
                "; ".join(e.vetoes) or "movable",
            )
            for e in scattered.pods[:_PLACES]
        ]
        title = "Enough cards are free, but scattered. In the way"
        section(title, [*blockers, *_more(len(scattered.pods) - _PLACES)])
        section("Nothing is moved for it", ([line] for line in scattered.vetoes))
    for funnel in result.funnels:
        section(f"Nodes, for {count(funnel.pods, 'pod')} like {funnel.pod}", _steps(funnel))
    headings = "queue", "resource", "needs", "used", "fair share", "cap", ""
    scarcest = result.quota[0].resource if result.quota else ""
    quota = (q for q in result.quota if base_of(q.resource) == scarcest or q.capability is not None)
    section("Quota", map(_quota, quota), *headings)
    section("Past use", ([line] for line in result.past_use))
    ahead = [
        (
            rival.job,
            count(rival.pods, "pod"),
            f"queue {rival.queue}, priority {rival.priority}",
            "room is held for it" if rival.reserved else _HEADLINES[rival.state][0],
        )
        for rival in result.ahead
    ]
    section("Ahead of it", [*ahead, *_more(result.ahead_count - len(ahead))])
    for note in result.notes:
        console.print(Text(f"\nNote: {printable(note)}", "dim"))


def _summary(result: Explanation) -> str:
    pods = count(result.pods, "pod")
    if result.minimum != result.pods:
        pods += f", minimum {result.minimum}"
    if 0 < result.waiting < result.pods:
        pods += f", {result.waiting} waiting"
    queue = f"queue {result.queue}" if result.queue else "no queue"
    return f"{pods}; {queue}; priority {result.priority}"


def _more(rest: int) -> list[tuple[str]]:
    return [(f"and {rest} more",)] if rest > 0 else []


def _device(device: Json) -> str:
    parts = [f"{device['memoryMiB']} MiB"] if device.get("memoryMiB") else []
    parts += [f"{device['cores']} cores"] if device.get("cores") else []
    return f"{device['id']} ({', '.join(parts)})" if parts else str(device["id"])


def _steps(funnel: Funnel) -> list[tuple[str, str]]:
    width = len(str(funnel.nodes)) + 1
    left = funnel.steps[-1].left if funnel.steps else funnel.nodes
    room = f", with room for at most {count(funnel.room, 'pod')}" if left else ""
    return [
        (f"{funnel.nodes:{width}}", "in the cluster"),
        *((f"{-step.nodes:{width}}", step.text) for step in funnel.steps),
        (f"{left:{width}}", f"left{room}"),
    ]


def _quota(quota: Quota) -> list[str]:
    base = base_of(quota.resource)

    def amount(units: float | None) -> str:
        if units is None:
            return "-"
        words = say(base if in_bytes(base) else "", units * 1000)
        return words.split()[0]

    amounts = quota.needed, quota.used, quota.deserved, quota.capability
    over = quota.capability is not None and quota.used + quota.needed > quota.capability
    return [quota.queue, quota.resource, *map(amount, amounts), "over the cap" * over]


def _start(expected: str | None, now: float) -> str:
    if expected is None:
        return "unknown: the run times that pods state do not tell"
    minutes = max(round((wire.seconds(datetime.fromisoformat(expected)) - now) / 60), 1)
    span = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
    return f"{expected}, in {span}, if pods end on time"
