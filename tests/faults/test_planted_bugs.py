"""The simulation finds a bug that is planted against each guarantee. `-s` shows the seeds."""

import re

import pytest
from msgspec.structs import replace

from gangline.engine.actions import victims
from gangline.engine.ledger import running, terms
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Job
from gangline.engine.pending.freed_room import FreedRoom
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.plugins.dra.claims import Claims as ClaimBook
from gangline.engine.plugins.gpushare.occupancy import Occupancy
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.engine.plugins.gpushare.quota import Quota
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.quota.queues import Queues as QueueBook
from gangline.formats.hami import locks
from gangline.model.api import WRITE_TIMEOUT
from gangline.model.reasons import ClusterEvent, Reason, Refusal
from gangline.scheduler.binding.binder import Binder
from gangline.scheduler.binding.dra import ClaimStep
from gangline.scheduler.core import Core
from gangline.scheduler.status import reports
from gangline.scheduler.store import Store
from tests.faults.clusters import Pools, Taints
from tests.faults.devices import CardQuota, Claims, Shares
from tests.faults.features import Budgets, Feature, Priorities, Resources
from tests.faults.network import NO_ANSWER, Fate
from tests.faults.queues import Queues, QueueTrees
from tests.faults.simulation import SeedFailedError, Simulation
from tests.faults.tenants import Tenants
from tests.faults.world import START, World


class LateLocks(Feature):
    """Many writes to nodes land after their sender has given up, which is otherwise rare."""

    def start(self, world):
        def delay(request):
            if "/nodes/" in request.path and world.now < START + 60 and world.random.random() < 0.4:
                return Fate(world.random.uniform(0, WRITE_TIMEOUT), 0.01, NO_ANSWER)
            return None

        world.network.rules.append(delay)


def skip_the_start_up_barrier(patch):
    patch(Core, "missing", lambda self: [])


def free_a_bind_that_timed_out(patch):
    post = Binder._post

    def give_up(*arguments):
        task, reply = post(*arguments), None
        try:
            while reply is None or getattr(reply, "status", None) != 0:
                reply = yield task.send(reply)
        except StopIteration as stop:
            return stop.value
        return Refusal(Reason.BIND_FAILED, "it timed out")

    patch(Binder, "_post", give_up)


def drop_the_precondition_of_a_lock(patch):
    swap = locks.swap
    patch(locks, "swap", lambda lock, node, version, value: swap(lock, node, "", value))


def keep_what_a_relist_lacks(patch):
    finish = Store._finish_list

    def keep(self, cache):
        for known in cache.cached.values():
            known.listing = cache.listing
        finish(self, cache)

    patch(Store, "_finish_list", keep)


def evict_part_of_a_gang(patch):
    patch(victims, "lost_with", lambda _, info: (info,))


def wake_nobody_when_room_is_freed(patch):
    patch(FreedRoom, "helps", lambda *_: False)


def lead_while_the_last_leader_may_still_write(patch):
    elect = World._elect
    patch(World, "_elect", lambda self, wait: elect(self, 0))


def count_no_pod_until_it_is_bound(patch):
    count = Ledger._count

    def forget(ledger, info, booking, sign):
        count(ledger, info, booking, sign)
        for name, units in info.pod.shape.requests.items() if not info.pod.node else ():
            ledger.free[name][booking.row] += sign * units

    patch(Ledger, "_count", forget)


def count_no_share_on_its_card(patch):
    patch(Occupancy, "put", lambda *_: None)
    patch(GpuSharePlugin, "lost_card", lambda *_: "")


def count_no_device_until_its_claim_is_written(patch):
    patch(ClaimBook, "hold", lambda *_: None)
    patch(ClaimStep, "_clash", lambda *_: "")


def ignore_the_limits_of_queues(patch):
    patch(QueueBook, "limits", lambda *_: [])


def ignore_what_a_namespace_has_used(patch):
    patch(Quota, "_left", lambda self, resource, hard: hard)


def evict_without_a_look_at_quota(patch):
    limits = QueueBook.limits
    patch(QueueBook, "limits", lambda s, name, ahead=False: [] if ahead else limits(s, name))


def evict_what_is_protected(patch):
    for module in (running, victims):
        patch(module, "safe_until", lambda info: 0.0 if info.pod.node else float("inf"))


def start_a_gang_with_one_pod(patch):
    patch(Job, "minimum", property(lambda job: 1))


def say_nothing_on_a_group(patch):
    report = reports.group_report
    patch(reports, "group_report", lambda *about: report(*about)._replace(conditions=()))


def give_no_claim_back(patch):
    patch(ClaimStep, "_give_back", lambda *_, **__: iter(()))


def forget_no_job(patch):
    patch(Ledger, "_drop_job_if_unused", lambda *_: None)


def look_for_victims_only_once(patch):
    add = Requeuer.add
    patch(
        Requeuer,
        "add",
        lambda self, *topics: add(self, *(t for t in topics if t != ClusterEvent.VICTIMS)),
    )


def count_idle_room_that_a_job_cannot_use(patch):
    """While all that is asked for fits the cluster on paper, nobody is seen to borrow."""

    def excess(self, other, queue, resources, nominated=False):
        queues, name = self._queues, queue.key
        counted = queues.counted(name, resources)
        return {r: queues.placed(name, r) > queues.shares(r).get(name, 0) for r in counted}

    patch(Entitlement, "excess", excess)


def let_a_bound_pod_follow_its_edited_queue(patch):
    patch(terms, "with_terms", lambda ledger, info, pod: replace(pod, terms=None))
    patch(terms, "before_change", lambda *_: [])


# The search for a rare bug begins at a seed that is known to find it, to save time.
FIRST_SEED = {
    evict_without_a_look_at_quota: 50,
    say_nothing_on_a_group: 73,
    give_no_claim_back: 187,
    look_for_victims_only_once: 171,
    count_idle_room_that_a_job_cannot_use: 62,
}


@pytest.mark.parametrize(
    ("plant", "features", "finding"),
    [
        (skip_the_start_up_barrier, [Priorities], "decided before loading"),
        (free_a_bind_that_timed_out, [Priorities], "yet to land"),
        (count_no_pod_until_it_is_bound, [], "overbooks Resources"),
        (drop_the_precondition_of_a_lock, [Shares, LateLocks], "lock was taken|without its lock"),
        (keep_what_a_relist_lacks, [Priorities], "has seen go|fits, but waits|missing"),
        (evict_part_of_a_gang, [Priorities], "gang was torn"),
        (wake_nobody_when_room_is_freed, [Priorities], "fits, but waits"),
        (lead_while_the_last_leader_may_still_write, [Priorities], "deposed leader"),
        (count_no_share_on_its_card, [Shares], "overbooks Shares"),
        (count_no_device_until_its_claim_is_written, [Claims], "was given to"),
        (ignore_the_limits_of_queues, [Queues], "overbooks Queues"),
        (ignore_what_a_namespace_has_used, [Shares, CardQuota], "overbooks CardQuota"),
        (evict_without_a_look_at_quota, [Priorities, Queues], "would not let"),
        (evict_what_is_protected, [Priorities], "it is protected"),
        (start_a_gang_with_one_pod, [], "placed in part"),
        (say_nothing_on_a_group, [], "partial gang .* does not say why"),
        (give_no_claim_back, [Claims], "leaked"),
        (forget_no_job, [], "still remembered"),
        (count_idle_room_that_a_job_cannot_use, [Pools, QueueTrees, Taints], "quota, but waits"),
        (let_a_bound_pod_follow_its_edited_queue, [Queues, Tenants], "overbooks Queues"),
        (look_for_victims_only_once, [Priorities, Budgets], "a fresh process decides otherwise"),
    ],
    ids=lambda value: getattr(value, "__name__", "").replace("_", " "),
)
def test_a_planted_bug_is_found(monkeypatch, plant, features, finding):
    plant(monkeypatch.setattr)
    for seed in range(FIRST_SEED.get(plant, 0), 1000):
        try:
            Simulation(seed, shares=dict.fromkeys((Resources, *features), 1)).run()
        except SeedFailedError as failure:
            if re.search(finding, str(failure)):
                return print(plant.__name__, str(failure).splitlines()[0])
    return pytest.fail("no seed found it")
