"""Volcano Jobs and MPIJobs. Their PodGroups make the gangs, so only their end is read here."""

from gangline.formats.wire import Object, Wire
from gangline.formats.workloads.reading import Reading, Status
from gangline.model.workloads import Workload

_LIVE = ("", "Pending", "Running", "Restarting")


class _State(Wire):
    phase: str = ""


class _VolcanoStatus(Wire):
    state: _State = _State()


class VolcanoJobObject(Object):
    status: _VolcanoStatus = _VolcanoStatus()


class _RunPolicy(Wire):
    suspend: bool = False


class _MPISpec(Wire):
    run_policy: _RunPolicy = _RunPolicy()


class MPIJobObject(Object):
    spec: _MPISpec = _MPISpec()
    status: Status = Status()


def read_volcano_job(source: VolcanoJobObject, reading: Reading) -> Workload:
    return reading.workload(source.metadata, idle=source.status.state.phase not in _LIVE)


def read_mpi_job(source: MPIJobObject, reading: Reading) -> Workload:
    idle = source.spec.run_policy.suspend or source.status.ended
    return reading.workload(source.metadata, idle=idle)
