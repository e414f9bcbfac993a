"""A second ledger that follows the live one, so that a long search sees nothing change."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Booking, Job, PodInfo
from gangline.engine.state import ClusterState
from gangline.model.policy import Policy

_POD_WORK, _OBJECT_WORK = 15, 40


class Copy:
    """Objects are immutable and shared, so only the records and indexes are made twice.

    The live ledger may change whenever the copy's meter pauses it.
    """

    def __init__(self, live: ClusterState) -> None:
        self._live, source = live, live.ledger
        self.state = ClusterState(Ledger(source.policy, [type(each) for each in source.plugins]))
        self.state.past = live.past  # it names only queues, and no trial changes it
        self.ledger, self.state.moves = self.state.ledger, live.moves
        # What has changed on the live ledger since it was copied.
        self._pods = dict.fromkeys(source.pods)
        self._objects = dict.fromkeys(source.keys())

    @property
    def behind(self) -> bool:
        return bool(self._pods or self._objects)

    def note_pods(self, infos: Iterable[PodInfo]) -> None:
        self._pods.update({info.pod.uid: None for info in infos})

    def note_object(self, kind: type, key: str) -> None:
        self._objects[kind, key] = None

    def catch_up(self) -> None:
        """This returns at a moment when the copy is equal to the live ledger."""
        source, ledger = self._live.ledger, self.ledger
        while self.behind:
            if ledger.policy is not source.policy:
                ledger.configure(source.policy)
                self.state.changed(Policy)
            elif self._objects:  # nodes come first, as a node's new cards recount its pods
                kind, key = self._objects.popitem()[0]
                self._put(kind, key, source.all(kind).get(key))
            else:
                uid = self._pods.popitem()[0]
                self._put_pod(uid, source.pods.get(uid))
        self.state.disrupted = {key: set(pods) for key, pods in self._live.disrupted.items()}
        self.state.queues.forget()
        for job in ledger.nominations:
            self.twin(source.jobs[job.key])
        for name, accounts in ledger.accounts.items():
            for priority, account in accounts.items():
                if account.unfit != (unfit := source.accounts[name][priority].unfit):
                    account.unfit, ledger.changed_queues[name] = dict(unfit), None

    def clear(self) -> None:
        """The garbage collector cannot see a ledger's records, so it would never free them."""
        for uid in list(self.ledger.pods):
            self._put_pod(uid, None)
        for kind, key in list(self.ledger.keys()):
            self._put(kind, key, None)

    def twin(self, job: Job) -> Job | None:
        if twin := self.ledger.jobs.get(job.key):
            twin.refusal, twin.reservation, twin.extra = job.refusal, job.reservation, job.extra
            twin.seniority, twin.ranks = job.seniority, job.ranks
            twin.hold, twin.started = job.hold, job.started
        return twin

    def originals(self, infos: Iterable[PodInfo]) -> list[PodInfo]:
        pods = self._live.ledger.pods
        return [pods[info.pod.uid] for info in infos if info.pod.uid in pods]

    def translate(self, bookings: Mapping[PodInfo, Booking]) -> dict[PodInfo, Booking]:
        """This gives the same bookings in the live ledger's terms, less any that lost their pod."""
        pods, rows, names = (
            self._live.ledger.pods,
            self._live.ledger.nodes.rows,
            self.ledger.nodes.names,
        )
        return {
            pods[info.pod.uid]: replace(booking, row=rows[names[booking.row]])
            for info, booking in bookings.items()
            if info.pod.uid in pods and names[booking.row] in rows
        }

    def _put(self, kind: type, key: str, value: object | None) -> None:
        for job in [*self.ledger.put(kind, key, value), self.ledger.jobs.get(key)]:
            if isinstance(job, Job):
                self.state.running.note(job.pods.values())
        self.state.changed(kind)
        self._commit(_OBJECT_WORK)

    def _put_pod(self, uid: str, info: PodInfo | None) -> None:
        ledger = self.ledger
        if info is None:
            twin = ledger.remove_pod(uid)
        else:
            booking, node = info.booking, self._live.ledger.node_of(info)
            kept = info.since, info.refusal, info.retry_at
            twin = ledger.put_pod(info.pod)
            twin.since, twin.refusal, twin.retry_at = kept
            twin.job.extra = info.job.extra
            booking = booking and replace(booking, row=ledger.nodes.row(node))
            if twin.booking != booking:
                ledger.assign(twin, booking)
        self.state.running.note([twin] if twin else [])
        self._commit(_POD_WORK)

    def _commit(self, work: int) -> None:
        self.state.running.note(self.ledger.before())
        self.ledger.commit()
        for index in self.ledger.announcing:
            list(index.news())  # nobody waits on the copy, but unread news would pile up
        self.ledger.meter.add(work)


class Twins:
    """These are the copy's records of some live jobs, looked up each time that they are read."""

    def __init__(self, copy: Copy, jobs: Iterable[Job]) -> None:
        self._copy, self._jobs = copy, jobs

    def __iter__(self) -> Iterator[Job]:
        return filter(None, map(self._copy.twin, list(self._jobs)))
