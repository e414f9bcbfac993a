"""What a shadow has found since it started. It names no job, as it is served beside the metrics."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gangline.model.wording import span

STRANDED = "stranded"

_MEANINGS = {
    "would_start": "waited, though Gangline would have started them",
    "would_admit": "waited for admission, which Gangline would have given",
    "would_preempt": "waited, though Gangline would have evicted others for them",
    "partial": "held room with fewer pods than their minimum",
    STRANDED: "GPUs idled on nodes with too little else for any GPU pod",
}


class Seen(Struct, frozen=True):
    finding: str
    gpus: float
    seconds: float  # for which it has lasted
    is_new: bool


class _Total(Struct):
    jobs: int = 0
    gpu_seconds: float = 0.0
    longest: float = 0.0


class Summary:
    def __init__(self) -> None:
        self._totals = defaultdict[str, _Total](_Total)
        self._began = self._last = 0.0

    def add(self, now: float, found: Iterable[Seen], stranded: float) -> None:
        """This takes one round's findings. A new one counts from when it was first seen."""
        step = now - self._last if self._last else 0.0
        self._began, self._last = self._began or now, now
        self._totals[STRANDED].gpu_seconds += stranded * step
        for each in found:
            total = self._totals[each.finding]
            total.jobs += each.is_new
            total.gpu_seconds += each.gpus * (each.seconds if each.is_new else step)
            total.longest = max(total.longest, each.seconds)

    def __str__(self) -> str:
        lines = [f"In {span(self._last - self._began)} beside the present scheduler:", ""]
        lines.append(f"{'Finding':<15}{'Jobs':>6}{'GPU-hours':>12}{'Longest':>12}   Meaning")
        for name, meaning in _MEANINGS.items():
            total = self._totals.get(name) or _Total()
            jobs = "-" if name == STRANDED else total.jobs
            longest = span(total.longest) if total.jobs else "-"
            hours = total.gpu_seconds / 3600
            lines.append(f"{name:<15}{jobs:>6}{hours:>12.2f}{longest:>12}   {meaning}")
        return "\n".join(lines) + "\n"
