"""What became of each job in a replay."""

import math

from msgspec import Struct

from gangline.offline.simulation.workload import TimedJob

FINISHED, NODE_FAILED = "Finished", "NodeFailed"


class Run(Struct):
    """A span of time in which all of a job's pods ran together."""

    start: float
    nodes: tuple[str, ...]  # by rank
    end: float = math.inf
    kept: float = 0.0  # seconds of work, up to its last checkpoint or its end
    cause: str = ""  # FINISHED, NODE_FAILED, or the purpose of an eviction

    @property
    def evicted(self) -> bool:
        return self.cause not in ("", FINISHED, NODE_FAILED)

    @property
    def lost(self) -> float:
        return self.end - self.start - self.kept


class History(Struct, eq=False):
    job: TimedJob
    key: str
    runs: list[Run] = []
    waited: float = 0.0
    problem: str = ""  # why it never finished

    @property
    def delay(self) -> float:
        """This is its end, less its submit time and its run time, so lost work counts."""
        return max(self.runs[-1].end - self.job.submit - self.job.run_time, 0.0)

    @property
    def outages(self) -> list[tuple[float, float]]:
        """This gives the time of each failure that stopped it, and when it ran again."""
        pairs = zip(self.runs, self.runs[1:], strict=False)
        return [(run.end, then.start) for run, then in pairs if run.cause == NODE_FAILED]
