"""The controllers by name: what each reconciles, reads and may write."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec import Struct

from gangline.controllers import cron_job, job, jobflow, mpi_retries, mpijob, podgroup, queue
from gangline.controllers.cache import View
from gangline.controllers.writes import Outcome, Precaution
from gangline.formats import kinds
from gangline.formats.controlled import Pod
from gangline.model.api import Kind
from gangline.model.errors import InvalidError

Reconciler = Callable[[Any, View, float], Outcome]

_KEEP = ("create", "patch", "delete")


class Controller(Struct, frozen=True):
    """It watches the kinds in `reconcilers` and `reads`. `writes` has the other verbs."""

    reconcilers: dict[Kind, Reconciler]
    reads: tuple[Kind, ...]
    writes: dict[tuple[Kind, str], tuple[str, ...]]
    before_eviction: Callable[[Pod, View], Precaution | None] = lambda *_: None

    @property
    def watches(self) -> tuple[Kind, ...]:
        return (*self.reconcilers, *self.reads)


CONTROLLERS = {
    "mpijob": Controller(
        {kinds.MPI_JOB: mpijob.reconcile},
        (
            *(kinds.POD, kinds.BATCH_JOB, kinds.SERVICE, kinds.CONFIG_MAP),
            *(kinds.VOLCANO_GROUP, kinds.COSCHEDULING_GROUP, kinds.PRIORITY_CLASS),
        ),
        {
            (kinds.MPI_JOB, ""): ("get",),
            (kinds.MPI_JOB, "status"): ("patch",),
            (kinds.MPI_JOB, "finalizers"): ("update",),
            (kinds.POD, ""): ("create", "delete"),
            (kinds.BATCH_JOB, ""): ("create", "patch"),
            (kinds.BATCH_JOB, "status"): ("patch",),
            (kinds.SERVICE, ""): ("create", "patch"),
            (kinds.CONFIG_MAP, ""): ("create", "patch"),
            (kinds.SECRET, ""): ("get", "create"),
            (kinds.VOLCANO_GROUP, ""): _KEEP,
            (kinds.COSCHEDULING_GROUP, ""): _KEEP,
        },
        mpi_retries.before_eviction,
    ),
    "job": Controller(
        {
            kinds.VOLCANO_JOB: job.reconcile,
            kinds.COMMAND: partial(queue.drop_stray_command, kinds.VOLCANO_JOB),
        },
        (
            *(kinds.POD, kinds.SERVICE, kinds.CONFIG_MAP, kinds.NETWORK_POLICY),
            *(kinds.VOLCANO_GROUP, kinds.QUEUE, kinds.PRIORITY_CLASS, kinds.VOLUME_CLAIM),
            kinds.NAMESPACE,
        ),
        {
            (kinds.VOLCANO_JOB, ""): ("get", "patch", "delete"),
            (kinds.VOLCANO_JOB, "status"): ("patch",),
            (kinds.VOLCANO_JOB, "finalizers"): ("update",),
            (kinds.COMMAND, ""): ("delete",),
            (kinds.POD, ""): ("create", "delete"),
            (kinds.SERVICE, ""): _KEEP,
            (kinds.CONFIG_MAP, ""): _KEEP,
            (kinds.NETWORK_POLICY, ""): _KEEP,
            (kinds.SECRET, ""): ("get", "create"),
            (kinds.VOLUME_CLAIM, ""): ("create",),
            (kinds.VOLCANO_GROUP, ""): _KEEP,
        },
        job.before_eviction,
    ),
    "cronjob": Controller(
        {kinds.VOLCANO_CRON_JOB: cron_job.reconcile},
        (kinds.VOLCANO_JOB,),
        {
            (kinds.VOLCANO_CRON_JOB, ""): ("get",),
            (kinds.VOLCANO_CRON_JOB, "status"): ("patch",),
            (kinds.VOLCANO_CRON_JOB, "finalizers"): ("update",),
            (kinds.VOLCANO_JOB, ""): ("create", "delete"),
        },
    ),
    "jobflow": Controller(
        {kinds.JOB_FLOW: jobflow.reconcile, kinds.JOB_TEMPLATE: jobflow.reconcile_template},
        (kinds.VOLCANO_JOB,),
        {
            (kinds.JOB_FLOW, ""): ("get",),
            (kinds.JOB_FLOW, "status"): ("patch",),
            (kinds.JOB_FLOW, "finalizers"): ("update",),
            (kinds.JOB_TEMPLATE, "status"): ("patch",),
            (kinds.VOLCANO_JOB, ""): ("create", "delete"),
        },
    ),
    "podgroup": Controller(
        {kinds.POD: podgroup.reconcile, kinds.VOLCANO_GROUP: podgroup.follow_scale},
        (*podgroup.OWNER_KINDS, kinds.QUEUE),
        {(kinds.POD, ""): ("get", "patch"), (kinds.VOLCANO_GROUP, ""): _KEEP}
        | {(kind, ""): ("get",) for kind in podgroup.OWNER_KINDS},
    ),
    "queue": Controller(
        {
            kinds.QUEUE: queue.reconcile,
            kinds.COMMAND: queue.screen_command,
            kinds.NAMESPACE: queue.create_standard,
        },
        (kinds.VOLCANO_GROUP,),
        {
            (kinds.QUEUE, ""): ("create", "patch"),
            (kinds.QUEUE, "status"): ("patch",),
            (kinds.COMMAND, ""): ("delete",),
        },
    ),
}


def named(names: Iterable[str]) -> dict[str, Controller]:
    """Raises InvalidError."""
    wanted = {name.strip() for name in names} - {""}
    if unknown := sorted(wanted - {*CONTROLLERS, "all"}):
        problem = f"{unknown[0]!r} is not one of {', '.join(CONTROLLERS)} or all"
        raise InvalidError("--controllers", problem)
    return {name: each for name, each in CONTROLLERS.items() if wanted & {name, "all"}}
