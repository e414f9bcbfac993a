"""Mends a PodGroup that is wrong about pods that are created only after the others start.

Trainer counts them for a job with `dependsOn`, and LeaderWorkerSet for exclusive topology.
Taken at its word, it would wait for ever. Under `LeaderReady`, LeaderWorkerSet writes one that
counts the leader alone, and its minResources leave out GPUs that the template gives only as limits.
"""

from msgspec.structs import replace

from gangline.engine import Engine
from gangline.model.groups import Group
from gangline.model.workloads import Workload


class StatedGroups:
    """This passes PodGroups on to the engine, each with the counts of its workload if need be."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stated: dict[str, Group] = {}  # only those that the engine has another version of
        self._derived: dict[str, tuple[Group, Workload]] = {}

    def put(self, key: str, group: Group | None) -> None:
        self._stated.pop(key, None)
        if group is None:
            return self._engine.remove(Group, key)
        if key in self._derived and _needs_mending(group, *self._derived[key]):
            self._stated[key], derived = group, self._derived[key][0]
            group = replace(
                group,
                minimum=derived.minimum,
                task_minimums=derived.task_minimums,
                expected=derived.expected,
                hold_periods=derived.hold_periods,
                min_resources={},  # they count the same pods
                topology=derived.topology or group.topology,
                subgroups=group.subgroups or derived.subgroups,
            )
        return self._engine.put(group, key)

    def derive(self, key: str, derived: Group, workload: Workload) -> None:
        self._derived[key] = derived, workload
        self._put_again(key)

    def forget(self, key: str, derived_key: str) -> None:
        """The workload's gang has gone, though a later stage may have taken its place."""
        if key in self._derived and self._derived[key][0].key == derived_key:
            del self._derived[key]
            self._put_again(key)

    def gang_of(self, key: str) -> str:
        return self._derived[key][0].key if key in self._derived else key

    def _put_again(self, key: str) -> None:
        if group := self._stated.get(key) or self._engine.ledger.all(Group).get(key):
            self.put(key, group)


def _needs_mending(group: Group, derived: Group, workload: Workload) -> bool:
    """A group with more members than the workload has pods also waits for something else."""
    at_first = sum(role.pods for role in workload.roles if not (role.shape or role.stage))
    # LeaderWorkerSet names its own after the group and revision. A user's smaller minimum stands.
    name = "/".join(derived.key.split("/")[:2])
    generated = bool(workload.parts) and group.key.startswith(f"{name}-")
    return at_first - generated < group.minimum <= sum(role.pods for role in workload.roles)
