import pytest

from tests.scheduler.workloads.test_resolver import Live, in_pod_group, leader_ready, names
from tests.support import operators
from tests.support import workloads as w
from tests.support.build import node, nodes


def begun(live, name, make, **options):
    job = make(name, lambda owner: live.put(owner) and owner, **options)
    first = next(job)
    live.put(first).run(1)
    return job, first


def finished(live, job, first):
    def bound(wanted):
        return [live.run(1).bound[name] for name in wanted]

    return operators.finish(job, first, live.put, bound)


@pytest.mark.parametrize("title", [title for title in operators.JOBS if "exclusive" in title])
def test_later_pods_find_their_domains_free_of_other_units(title):
    live = Live(operators.NODES)
    a, _ = (begun(live, name, operators.JOBS[title]) for name in "ab")
    assert set(live.bound) == names(a[1])
    pods = finished(live, *a)
    assert (len(pods), set(live.bound)) == (4, names(pods))


def test_jobsets_of_different_priorities_may_share_domains():
    live, make = Live(operators.NODES), operators.JOBS["small exclusive Jobs, dependsOn"]
    jobs = [begun(live, name, make, priority=i) for i, name in enumerate("ab")]
    assert len(live.bound) == 2
    assert [len(finished(live, *job)) for job in jobs] == [4, 4]


def test_many_exclusive_jobs_start_in_one_turn():
    live = Live([node(f"n{i}", labels={operators.PAIR: str(i // 4)}) for i in range(256)])
    exclusive = {operators.JOBSET_EXCLUSIVE: operators.PAIR}
    begun(live, "a", operators.jobset, jobs=[w.replicated("w", 4, 64)], annotations=exclusive)
    assert set(live.bound) == {"a-w-0-0"}


def test_a_users_pod_group_may_ask_for_the_leader_alone():
    (pod_group, owner), leader, _ = in_pod_group(leader_ready, 1)("a")
    del pod_group["spec"]["minResources"]
    assert set(Live(nodes(1), pod_group, owner, leader).run().bound) == names(leader)
