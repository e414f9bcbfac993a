"""How long jobs may run, and how they are treated meanwhile. docs/long-runs.md explains each."""

from enum import StrEnum

from msgspec import Struct, structs


class RunRules(Struct, frozen=True, kw_only=True, gc=False):
    """An admin sets these for the cluster or a queue. Zero turns one off."""

    give_back_seconds: float = 0.0  # a gang that has lost a member waits this long for a node
    min_run_seconds: float = 0.0
    default_run_seconds: float = 0.0
    max_run_seconds: float = 0.0
    notice_seconds: float = 0.0
    spare_nodes: int = 0  # that the queue's gangs share
    max_spare_nodes: int = 0  # that one job may ask for
    opportunistic: bool = False  # its jobs may run in reserved room that stands idle
    defragment: bool = False  # pods may be moved for its jobs, and its own movable pods for others

    def time_limit(self, stated: float) -> float:
        """This is the limit of a job that states a run time, or 0. It returns 0 for no limit."""
        if not (self.default_run_seconds or self.max_run_seconds):
            return 0.0
        return least_time(stated or self.default_run_seconds, self.max_run_seconds)


class Defragmentation(Struct, frozen=True, kw_only=True):
    """These limit the moves in all the queues that defragment."""

    pods_per_hour: int = 60
    cooldown_seconds: float = 3600.0  # a moved pod's successor stays this long
    max_lost_seconds: float = 0.0  # of one pod's unsaved work; 0 for no limit
    hold_seconds: float = 300.0  # its new room is kept this long after it should have gone


class RunOptions(Struct, frozen=True, kw_only=True, gc=False, cache_hash=True):
    """A user sets these on a pod, its group or its workload. None leaves one to the next."""

    run_seconds: float | None = None
    checkpoint_seconds: float | None = None
    spare_nodes: int | None = None
    movable: bool | None = None
    opportunistic: bool | None = None

    def over(self, outer: "RunOptions") -> "RunOptions":
        if outer is NO_OPTIONS or self is NO_OPTIONS:
            return self if outer is NO_OPTIONS else outer
        stated = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(outer, **stated)


NO_OPTIONS = RunOptions()


class Purpose(StrEnum):
    """Why a decision's victims go."""

    PREEMPT = "Preempted"  # or reclaimed, for the decision's job
    GIVE_BACK = "GivenBack"
    TIME_LIMIT = "TimeLimit"
    MOVE = "Moved"
    WINDOW = "Window"


def least_time(one: float, other: float) -> float:
    """Zero stands for no end."""
    return min(one, other) if one and other else one or other or 0.0
