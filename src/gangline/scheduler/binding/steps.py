"""What must be written for a pod before its Binding. A new kind of grant adds one step."""

from abc import ABC, abstractmethod

from gangline.engine import Booking, Job, PodInfo
from gangline.model.reasons import Refusal
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task


class BindBatch:
    """Pods that were booked together. It is signalled, as a topic, when it is abandoned."""

    def __init__(self, infos: list[PodInfo]) -> None:
        self.bookings: dict[PodInfo, Booking] = {e: e.booking for e in infos if e.booking}
        self.abandoned = False
        self.prepared = False
        self.sending = False
        self.bound = 0


class Step(ABC):
    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def applies(self, info: PodInfo) -> bool:
        """Whether a pod that has just been booked needs this step."""

    def prepare(self, info: PodInfo, batch: BindBatch) -> Task[Refusal | None]:
        """Write what the pod needs and wait until it is ready. No pod binds until all are."""
        yield from ()
        return None

    def enter(
        self, info: PodInfo, batch: BindBatch, annotations: dict[str, str]
    ) -> Task[Refusal | None]:
        """The last thing before this pod's Binding, to whose annotations it may add."""
        yield from ()
        return None

    def leave(self, info: PodInfo, batch: BindBatch, bound: bool) -> Task[None]:
        """Called once the pod is bound or certainly will not be, however far it got.

        A pod that is not bound keeps its booking until this has undone its writes.
        """
        yield from ()

    def lead(self) -> None:  # noqa: B027
        """This process has become the leader, and may write from now on."""

    def refused(self, job: Job) -> None:  # noqa: B027
        """A job was tried and must wait. It should not keep what an earlier try wrote."""
