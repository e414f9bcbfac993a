"""The one place where room is booked.

Everything in it is derived from the objects and from each pod's booking, and every booking
changes through `assign`. So one journal of (pod, previous booking) undoes anything.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from gangline.engine.ledger import homes
from gangline.engine.ledger.index import Index, Pricing
from gangline.engine.ledger.nodes import Nodes, Vector
from gangline.engine.ledger.records import Account, Booking, Job, PodInfo, State
from gangline.engine.ledger.rules import Rules
from gangline.engine.ledger.touched import Touched
from gangline.engine.work import Meter
from gangline.model.containers import enlist, tally, tally_in
from gangline.model.groups import Group, Queue, ResourceQuota
from gangline.model.nodes import Node
from gangline.model.pods import Grant, Pod, Terms
from gangline.model.policy import Policy
from gangline.model.quantity import Resources, add
from gangline.model.reasons import Topic

T = TypeVar("T")

_NOTHING: Resources = {}
_NO_ACCOUNT = Account("", 0)
_ASSIGN_WORK = 6


class Trial:
    """A trial rolls back every booking made inside it, unless it is kept. Trials nest."""

    __slots__ = ("_kept", "_ledger", "_mark")

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self._mark = len(ledger.journal)
        self._kept = False

    def __enter__(self) -> "Trial":
        return self

    def keep(self) -> None:
        self._kept = True

    def before(self) -> dict[PodInfo, Booking | None]:
        """This returns each pod changed since a place in the journal, with its booking then."""
        return self._ledger.before(self._mark)

    def booked(self) -> dict[PodInfo, Booking]:
        """This returns the bookings made in the trial, in the order that they were made."""
        changed = reversed(self.before().items())
        return {e: e.booking for e, old in changed if e.booking and e.booking is not old}

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._kept and error is None:
            return
        for info, booking in self.before().items():
            if info.booking is not booking:
                self._ledger.assign(info, booking)
        del self._ledger.journal[self._mark :]


class Ledger:
    """The ledger holds the cluster's objects and each pod's booking, as a scheduler cache does.

    From those it keeps the free resources of each node, the usage of each queue, and the plugins'
    indexes.
    """

    def __init__(self, policy: Policy, plugins: Iterable[Callable[["Ledger"], object]]) -> None:
        self.policy = policy
        self.meter = Meter()
        self.nodes = Nodes()
        self.allocatable = self.nodes.columns()
        self.free = self.nodes.columns()
        self.nominated = self.nodes.columns()  # the part of what is booked that is only nominated
        self.pods: dict[str, PodInfo] = {}  # by pod UID
        self.placeholders: dict[str, PodInfo] = {}  # those of them that are no real pods
        self.held: dict[str, dict[PodInfo, None]] = {}  # those of a hold, by its key
        self.spares: dict[PodInfo, None] = {}  # those that keep a spare node
        self.jobs: dict[str, Job] = {}
        self.pods_on_node: dict[int, dict[PodInfo, None]] = {}  # by row
        self.nominations: dict[Job, dict[PodInfo, None]] = {}
        # The same jobs by priority, or under None if their room is only reserved, and their pods.
        self._holders: dict[int | None, dict[Job, int]] = {}
        self.accounts: dict[str, dict[int, Account]] = {}  # by queue and priority
        self.accounts_version = 0  # rises when an account opens or closes
        self.changed_queues: dict[str, None] = {}  # in demand or in use; for their reader to empty
        self.foreign: dict[str, int] = {}  # by group: how many of its pods are another scheduler's
        self.class_quotas: dict[str, dict[str, ResourceQuota]] = {}  # by namespace and key
        self.rehomed: dict[Job, str] = {}  # since the last commit, with the queues that they left
        self.journal: list[tuple[PodInfo, Booking | None]] = []
        self.touched, self._committed = Touched(), 0
        self.version = 0  # it rises when the policy or an object changes, plain pods aside
        self._fading: set[str] = set()  # resources that nothing may have or ask for any more
        self._objects: defaultdict[type, dict[str, Any]] = defaultdict(dict)
        self._read_rules()
        self.plugins = [plugin(self) for plugin in plugins]
        self._plugins_of: dict[type, list[Any]] = {}
        self.indexes: list[Index] = self.plugins_of(Index)
        # These are called for every booking, and most indexes have no use for one or the other.
        self._counting = [each for each in self.indexes if type(each).count is not Index.count]
        self.announcing = [each for each in self.indexes if type(each).news is not Index.news]
        self.pricing: list[Pricing] = self.plugins_of(Pricing)

    def _read_rules(self) -> None:
        self.rules = Rules(self.all(Queue), self.policy.rules)
        self.run_seconds = self.rules.run_seconds

    def all(self, kind: type[T]) -> dict[str, T]:
        return self._objects[kind]

    def keys(self) -> list[tuple[type, str]]:
        """This names every object but the pods."""
        return [(kind, key) for kind, objects in self._objects.items() for key in objects]

    def plugin(self, kind: type[T]) -> T:
        found: T = self.plugins_of(kind)[0]
        return found

    def plugins_of(self, kind: type) -> list[Any]:
        """These plugins implement an interface."""
        if (found := self._plugins_of.get(kind)) is None:
            found = self._plugins_of[kind] = [p for p in self.plugins if isinstance(p, kind)]
        return found

    def holders(self, below: float = -math.inf) -> list[Job]:
        """These jobs have reserved room, or are nominated for some at a priority below this."""
        groups = (jobs for key, jobs in self._holders.items() if key is None or key < below)
        return list({job: None for jobs in groups for job in jobs})

    def node_of(self, info: PodInfo) -> str:
        return self.nodes.names[info.booking.row] if info.booking else ""

    # Bookings

    def trial(self) -> Trial:
        return Trial(self)

    def booking(
        self, info: PodInfo, row: int, state: State, grants: tuple[Grant, ...] = ()
    ) -> Booking:
        return Booking(row, state, self._price(info, row, grants), grants)

    def _price(self, info: PodInfo, row: int | None, grants: tuple[Grant, ...]) -> Resources:
        charge = info.pod.shape.charge
        for plugin in self.pricing:
            charge = plugin.charge(info, row, grants, charge)
        return charge

    def reprice(self, info: PodInfo) -> None:
        """A plugin calls this when what it charges for a pod has changed."""
        with self.recounting((info,)):
            pass

    @contextmanager
    def recounting(self, infos: Iterable[PodInfo]) -> Iterator[None]:
        """Counts pods out, and in again once what they hold or pay may have changed."""
        bookings = [(info, info.booking) for info in infos]
        for info, _ in bookings:
            self._withdraw(info)
        yield
        for info, old in bookings:
            # A bind on its way knows its booking by identity. Its echo will correct the charge.
            if old is None or old.state is State.ASSUMED:
                self._enter(info, old)
            else:
                self._enter(info, replace(old, charge=self._price(info, old.row, old.grants)))

    def assign(self, info: PodInfo, booking: Booking | None) -> None:
        old = info.booking
        self.journal.append((info, old))
        if old is not None:
            self._count(info, old, -1)
        info.booking = booking
        if booking is not None:
            self._count(info, booking, 1)
        self.meter.add(_ASSIGN_WORK)

    def restate(self, info: PodInfo, state: State) -> None:
        assert info.booking
        self.assign(info, replace(info.booking, state=state))

    def _count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        row, job, state = booking.row, info.job, booking.state
        free = self.free
        for resource, units in info.pod.shape.requests.items():
            if resource in self.allocatable:
                free[resource][row] -= sign * units
            else:
                free.open(resource)[row] -= sign * units
                self._fading.add(resource)
        if job.uncounted is not None:
            job.uncounted[info] = None
        self.touched.add(row)
        if info.pod.shape.inter_pod:  # its terms bind other pods only while it is booked
            self.version += 1
        enlist(self.pods_on_node, row, info, sign)
        job.account.pay(booking, booking.charge, sign)
        if state is State.NOMINATED:
            enlist(self.nominations, job, info, sign)
            tally_in(self._holders, None if booking.reserved else job.priority, job, sign)
            for resource, units in info.pod.shape.requests.items():
                self.nominated.open(resource)[row] += sign * units
        elif state is not State.RELEASING:
            job.placed += sign
        for index in self._counting:
            index.count(info, booking, sign)

    def take(self, booking: Booking, amounts: Resources, sign: int) -> None:
        """A plugin counts what a booking takes of its node beyond the pod's requests."""
        for resource, units in amounts.items():
            self.free.open(resource)[booking.row] -= sign * units
            if booking.state is State.NOMINATED:
                self.nominated.open(resource)[booking.row] += sign * units

    def before(self, mark: int = 0) -> dict[PodInfo, Booking | None]:
        """Each entry touched since a place in the journal, with the booking that it had then."""
        return dict(reversed(self.journal[mark:]))

    def commit(self) -> None:
        """Make the journal final. No trial may be open."""
        self.journal.clear()
        self.rehomed.clear()
        at = self.nodes.at
        for row in set(self.touched.since(self._committed)):
            if at[row] is None and row not in self.pods_on_node:
                self.nodes.free(row)
        self.touched.trim()
        self._committed = self.touched.mark
        while self._fading:
            resource = self._fading.pop()
            self.allocatable.prune(resource)
            if resource not in self.allocatable:
                self.free.prune(resource)
                self.nominated.prune(resource)

    def lend(self, resource: str, change: Vector) -> None:
        """A plugin adds to each node's allocatable, or takes back what it added."""
        for columns in (self.allocatable, self.free):
            columns.open(resource)[:] += change
        self._fading.add(resource)
        self.nodes.forget()

    # Pods

    def put_pod(self, pod: Pod) -> PodInfo:
        info = self.pods.get(pod.uid)
        if info is None:
            held, old = None, None
            info = self.pods[pod.uid] = PodInfo(pod, self._job_for(pod))
        else:
            held, old = info.booking, info.pod
            self._withdraw(info)
            if info.job.key != homes.job_key(pod):
                self._leave(info)
                info.job = self._job_for(pod)
            info.pod = pod
        job = info.job
        alone = not job.pods
        job.pods[pod.uid] = info
        if pod.placeholder:
            self._note_placeholder(info, 1)
        if pod.shape.inter_pod or pod.claims or (old and old.claims):
            self._note(info, old, pod)
        self._enter(info, self._booking_for(info, held, old.nominated if old else ""))
        if homes.may_change_with(job, old, pod, alone):
            self._rehome(job)
        return info

    def fix_terms(self, info: PodInfo, terms: Terms) -> None:
        """The terms must be those that the pod has now, as nothing is counted again."""
        self._count_terms(info, -1)
        info.pod = replace(info.pod, terms=terms)
        self._count_terms(info, 1)
        if info.job.uncounted is not None:
            info.job.uncounted[info] = None

    def _count_terms(self, info: PodInfo, sign: int) -> None:
        pod, job = info.pod, info.job
        if pod.terms and pod.ours and not pod.finished:
            tally(job.bound_in, pod.terms.queue, sign)
            job.scheduled += sign * (not pod.terms.assumed)

    def remove_pod(self, uid: str) -> PodInfo | None:
        info = self.pods.pop(uid, None)
        if info is not None:
            if info.pod.placeholder:
                self._note_placeholder(info, -1)
            self._withdraw(info)
            if info.pod.claims:
                self._note(info, info.pod, None)
            self._leave(info)
        return info

    def _note_placeholder(self, info: PodInfo, sign: int) -> None:
        pod = info.pod
        if sign > 0:
            self.placeholders[pod.uid] = info
            self.spares |= {info: None} if pod.spare else {}
        else:
            del self.placeholders[pod.uid]
            self.spares.pop(info, None)
        if pod.held_for:
            enlist(self.held, pod.held_for, info, sign)

    def _note(self, info: PodInfo, old: Pod | None, new: Pod | None) -> None:
        self.version += 1
        for index in self.indexes:
            index.note(info, old, new)

    def _booking_for(self, info: PodInfo, held: Booking | None, nominated: str) -> Booking | None:
        """This returns the booking that follows from a pod's watched state and our decisions."""
        pod = info.pod
        if pod.finished:
            return None
        if pod.node:
            leaving = pod.terminating or (held is not None and held.state is State.RELEASING)
            state = State.RELEASING if leaving else State.BOUND
            return self.booking(info, self.nodes.row(pod.node), state, pod.grants)
        if held is not None and held.state is State.ASSUMED:
            return held  # its bind may land whatever else has changed
        if pod.terminating:
            return None
        if pod.ours and (held or pod.nominated == nominated):  # its status lags our decisions
            return held
        if pod.nominated:
            return self.booking(info, self.nodes.row(pod.nominated), State.NOMINATED)
        return None

    def _enter(self, info: PodInfo, booking: Booking | None) -> None:
        info.charge = self._price(info, None, ())
        self._demand(info, 1)
        if booking is not None:
            self.assign(info, booking)

    def _withdraw(self, info: PodInfo) -> None:
        self._demand(info, -1)
        info.charge = _NOTHING  # if entering it again fails, it is not counted out twice
        if info.booking is not None:
            self.assign(info, None)

    def _demand(self, info: PodInfo, sign: int) -> None:
        pod = info.pod
        if info.job.uncounted is not None:
            info.job.uncounted[info] = None
        if not (pod.terminating or pod.finished or pod.gates):
            add(info.job.account.demand, info.charge, sign)
        self.changed_queues[info.job.queue] = None
        self._count_terms(info, sign)
        if pod.queue and info.job.grouped:
            tally(info.job.pods_queues, pod.queue, sign)
        if pod.group and not pod.ours:
            tally(self.foreign, pod.group, sign)

    # Jobs

    def set_unfit(self, job: Job, unfit: bool) -> None:
        """The waiting pods of a job that can never fit do not count in its queue's demand."""
        if job.unfit:
            account, demand = job.unfit
            add(account.unfit, demand, -1)
            job.unfit, self.changed_queues[account.queue] = None, None
        if unfit:
            total: dict[str, int] = {}
            for info in job.waiting():
                add(total, info.charge, not info.pod.gates)
            add(job.account.unfit, total)
            job.unfit, self.changed_queues[job.queue] = (job.account, total), None

    def _job_for(self, pod: Pod) -> Job:
        key = homes.job_key(pod)
        if job := self.jobs.get(key):
            return job
        grouped = bool(homes.group_of(pod))
        job = self.jobs[key] = Job(key, _NO_ACCOUNT, grouped)
        job.account = self._open_account(*homes.settle(self, job, None if grouped else pod))
        return job

    def _leave(self, info: PodInfo) -> None:
        job = info.job
        job.remove(info)
        if homes.may_change_without(job, info.pod):
            self._rehome(job)
        self._drop_job_if_unused(job)

    def _drop_job_if_unused(self, job: Job) -> None:
        if not job.pods and job.group is None:
            del self.jobs[job.key]
            self._close_account(job.account)

    def _rehome(self, job: Job) -> bool:
        """Move a job to the account of its present queue and priority, if that is another."""
        home = homes.settle(self, job, None if job.grouped else next(iter(job.pods.values())).pod)
        if home == (job.queue, job.priority):
            return False
        self.rehomed.setdefault(job, job.queue)
        with self.recounting(job.pods.values()):
            self._close_account(job.account)
            job.account = self._open_account(*home)
        return True

    def _open_account(self, queue: str, priority: int) -> Account:
        accounts = self.accounts.setdefault(queue, {})
        account = accounts.get(priority) or accounts.setdefault(priority, Account(queue, priority))
        self.accounts_version += not account.jobs
        account.jobs += 1
        return account

    def _close_account(self, account: Account) -> None:
        account.jobs -= 1
        if not account.jobs:
            self.accounts_version += 1
            del self.accounts[account.queue][account.priority]
            if not self.accounts[account.queue]:
                del self.accounts[account.queue]

    # Other objects

    def put(self, kind: type, key: str, new: object | None) -> list[Topic]:
        """Store an object, or remove it with None. Returns the topics that this wakes."""
        objects = self._objects[kind]
        old = objects.get(key)
        if new == old:
            return []
        self.version += 1
        if new is None:
            del objects[key]
        else:
            objects[key] = new
        topics: list[Topic] = [(kind, key)]
        if kind is Node:
            self._put_node(key, old, cast(Node | None, new))
        elif kind is Group:
            self._put_group(key, cast(Group | None, new))
        elif kind is Queue:
            self._read_rules()
        elif kind is ResourceQuota:
            self._put_quota(key, cast(ResourceQuota | None, new))
        for job in homes.concerned(self, self.jobs.values(), old, new):
            asked = job.named_queue
            if self._rehome(job) or job.named_queue != asked:
                topics.append(job)
        for index in self.indexes:
            topics += index.changed(old, new)
        return topics

    def configure(self, policy: Policy) -> None:
        old, self.policy = self.policy, policy
        self.version += 1
        if old != policy:
            self._read_rules()
            for index in self.indexes:
                list(index.changed(old, policy))

    def _put_node(self, name: str, old: Node | None, new: Node | None) -> None:
        row = self.nodes.row(name)
        for node, sign in ((old, -1), (new, 1)):
            if node:
                for resource, units in node.allocatable.items():
                    self.allocatable.open(resource)[row] += sign * units
                    self.free.open(resource)[row] += sign * units
        kept = new.allocatable if new else _NOTHING
        if old:
            self._fading.update(old.allocatable.keys() - kept.keys())
        self.nodes.put(row, new)
        self.touched.add(row)

    def _put_quota(self, key: str, quota: ResourceQuota | None) -> None:
        namespace = key.partition("/")[0]
        quotas = self.class_quotas.pop(namespace, {})
        quotas.pop(key, None)
        if quota and quota.classes:
            quotas[key] = quota
        if quotas:
            self.class_quotas[namespace] = quotas

    def _put_group(self, key: str, group: Group | None) -> None:
        job = self.jobs.get(key)
        if job is None:
            job = self.jobs[key] = Job(key, self._open_account("", 0), grouped=True)
        if not (group and job.group and group.uid == job.group.uid):
            job.admitted, job.started = False, None
        if group and group.admitted:  # a standby learns it from what the leader wrote
            job.admitted = True
        if group and group.started is not None:
            job.started = job.started or group.started
        job.group = group
        self._rehome(job)
        self._drop_job_if_unused(job)
