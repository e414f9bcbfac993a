"""Claims under late echoes, lost replies, refusals, deletions and crashes."""

import random
from collections import Counter

import pytest

from gangline.formats import kinds
from gangline.formats.dra import FINALIZER
from gangline.scheduler.binding.dra import CONDITIONS_SECONDS
from tests.faults.actors import owned_by
from tests.faults.api_server import RefusedError
from tests.faults.network import NO_ANSWER, Fate, error
from tests.faults.objects import dig, is_finished, key_of, name_of, node_of, uid_of
from tests.faults.patches import merge
from tests.faults.world import World
from tests.support.build import gang, group, nodes, pod
from tests.support.dra import allocated, ask, claim, device, device_class, device_slice, using

CLAIMS = kinds.RESOURCE_CLAIM
BACKED = "example.com/gpu"


def devices_of(each):
    results = dig(each, "status", "allocation", "devices", "results", default=())
    return [(result["pool"], result["device"]) for result in results]


def consumers_of(each):
    return dig(each, "status", "reservedFor", default=[])


class DeviceWorld(World):
    """Adds the claim controller, and checks every write for a device that is given twice."""

    def __init__(self, count, devices, *manifests, **options):
        slices = [device_slice(f"n{i}", devices) for i in range(count)]
        backing = device_class(extendedResourceName=BACKED)
        super().__init__(nodes(count, gpus=0), slices, backing, *manifests, **options)
        self.server.observers.append(self._observe)

    @property
    def held(self):
        return {name_of(each): found for each in self.all(CLAIMS) if (found := devices_of(each))}

    def _observe(self, kind, old, new):
        if kind is CLAIMS and self.network.landing:
            given = Counter(each for found in self.held.values() for each in found)
            assert max(given.values(), default=1) == 1
        if kind is kinds.POD and new and node_of(new) and not (old and node_of(old)):
            self._check_reserved(new)
        if kind in (CLAIMS, kinds.POD):
            self.after(0.5, self._free)

    def _check_reserved(self, bound):
        refs = [*bound["spec"].get("resourceClaims", ())]
        refs += filter(None, [dig(bound, "status", "extendedResourceClaimStatus")])
        for ref in refs:
            own = self.get(CLAIMS, ref["resourceClaimName"])
            assert uid_of(bound) in [each["uid"] for each in consumers_of(own)]
            assert {pool for pool, _ in devices_of(own)} == {node_of(bound)}

    def _free(self):
        live = {uid_of(each) for each in self.all(kinds.POD) if not is_finished(each)}
        for each in self.all(CLAIMS):
            meta = each["metadata"]
            kept = [consumer for consumer in consumers_of(each) if consumer["uid"] in live]
            if kept:
                self.server.update(CLAIMS, key_of(each), {"status": {"reservedFor": kept}})
            elif FINALIZER in meta.get("finalizers", ()) and (
                consumers_of(each) or "deletionTimestamp" in meta
            ):
                freed = {"status": None, "metadata": {"finalizers": None}}
                self.server.update(CLAIMS, key_of(each), freed)


def claimant(name, count=1, **options):
    return [claim(name, ask(count=count)), pod(name, **using(name), **options)]


def team(name, size, **options):
    return [
        group(name, size),
        *(claimant(f"{name}-{i}", group=name, **options) for i in range(size)),
    ]


def is_allocation(request):
    return "resourceclaims" in request.path and b'"results"' in request.body


def test_late_echoes_give_no_device_twice():
    world = DeviceWorld(10, 8)
    world.network.lags[CLAIMS] = 2
    world.run(5).create([claimant(f"p{i}") for i in range(100)]).run(30)
    assert len(world.bound) == len(world.held) == 80
    assert len([path for path in world.sent("PATCH") if "resourceclaims" in path]) == 2 * 80


def test_a_gang_that_shares_a_claim_writes_it_twice_in_all():
    world = DeviceWorld(2, 1, claim("c"), gang("g", 20, **using("c"))).run(5)
    assert Counter(world.bound.values()) == {"n0": 20}
    assert len([path for path in world.sent("PATCH") if "resourceclaims" in path]) == 2


def test_every_claim_of_a_gang_is_written_before_its_first_binding():
    world = DeviceWorld(20, 8, team("g", 100))
    assert len(world.run(5, until=lambda: world.bound).held) == 100


def test_a_gang_with_a_refused_claim_gives_its_devices_to_others():
    def refuse(request):
        if "/g-2/status" in request.path and is_allocation(request):
            raise RefusedError(403, "a policy says no")

    world = DeviceWorld(1, 3, team("g", 3))
    world.server.admission.append(refuse)
    world.run(2.5).create(claimant("other", 3)).run(2)
    assert (list(world.bound), list(world.held)) == (["other"], ["other"])
    assert any("a policy says no" in str(each) for each in world.all(kinds.EVENT))


@pytest.mark.parametrize("asks", [using("p"), {"resources": {BACKED: "1"}}])
def test_a_refused_binding_gives_the_devices_back(asks):
    world = DeviceWorld(1, 1, claim("p"), pod("p", **asks))
    world.network.rules.append(
        lambda r: r.path.endswith("/binding") and Fate(None, reply=error(422))
    )
    world.run(0.9)
    assert world.sent("POST", "/binding")
    assert (world.held, [name_of(each) for each in world.all(CLAIMS)]) == ({}, ["p"])
    world.network.rules.clear()
    assert len(world.run(5).held) == len(world.bound) == 1


@pytest.mark.parametrize("writes", [0, 2, 4, 7, 8])
@pytest.mark.parametrize(
    "doomed", [claim("g-3"), pod("g-3"), group("g", 4), nodes(1)[0]], ids=key_of
)
def test_an_object_deleted_while_the_claims_are_written_leaks_nothing(doomed, writes):
    world = DeviceWorld(1, 4, team("g", 4))
    world.on_request.append(
        lambda *_: len(world.network.sent) == writes + 1 and world.delete(doomed)
    )
    world.run(10)
    assert sorted(world.held) == sorted(world.bound)
    world.delete([pod(f"g-{i}") for i in range(4)], nodes(1)).create(nodes(1))
    assert list(world.create(claimant("next", 4)).run(10).bound) == ["next"]


def test_a_write_that_lands_late_keeps_its_device_booked():
    world = DeviceWorld(1, 1, claimant("a"), claimant("b"))
    fates = iter([Fate(8, 1, NO_ANSWER)] + [Fate(None, 1, NO_ANSWER)] * 5)
    world.network.rules.append(lambda request: is_allocation(request) and next(fates, None))
    assert (list(world.run(60).bound), list(world.held)) == (["a"], ["a"])


@pytest.mark.parametrize("doubt", [NO_ANSWER, error(504)], ids=["no answer", "504"])
@pytest.mark.parametrize("refusal", [403, 409, 422])
@pytest.mark.parametrize(("lands", "winner"), [(8, "a"), (None, "b")])
def test_a_refused_retry_says_nothing_about_a_write_that_may_yet_land(
    doubt, refusal, lands, winner
):
    world = DeviceWorld(1, 1, claimant("a"), claimant("b"))
    fates = iter([Fate(lands, 1, doubt), Fate(None, reply=error(refusal))])
    world.network.rules.append(lambda request: is_allocation(request) and next(fates, None))
    assert world.run(7).held == {}
    assert (list(world.run(60).bound), list(world.held)) == ([winner], [winner])


@pytest.mark.parametrize("retry", [403, 429])
def test_a_deleted_pods_device_goes_to_nobody_while_its_allocation_may_yet_land(retry):
    world = DeviceWorld(1, 1, claimant("a"), claimant("b"))
    first, later = [Fate(8, 1, NO_ANSWER)], Fate(None, reply=error(retry))

    def rule(request):
        if is_allocation(request) and "/a/" in request.path:
            return first.pop() if first else later
        return None

    world.network.rules.append(rule)
    assert world.run(2).delete(pod("a")).run(5).held == {}
    world.run(1.2).network.rules.clear()
    assert (list(world.run(60).bound), list(world.held)) == (["b"], ["b"])


def test_a_claim_that_another_writer_allocates_first_is_used_as_it_is():
    world = DeviceWorld(2, 1, claimant("p"))
    theirs = {"status": allocated(claim("p"), "n1", "gpu-0")["status"]}
    world.on_request.append(lambda _, r: is_allocation(r) and world.patch(claim("p"), theirs))
    assert world.run(10).bound == {"p": "n1"}


def test_a_device_that_another_writer_takes_first_is_left_to_it():
    world = DeviceWorld(1, 2, claimant("p"))
    rival = [allocated(claim("rival"), "n0", "gpu-0")]
    world.on_request.append(lambda *_: rival and world.create(rival.pop()))
    assert world.run(10).held == {"p": [("n0", "gpu-1")], "rival": [("n0", "gpu-0")]}
    assert list(world.bound) == ["p"]


def test_devices_that_never_get_ready_are_given_up():
    world = DeviceWorld(1, [device("d", bindingConditions=["Attached"])], claimant("p"))
    assert list(world.run(CONDITIONS_SECONDS - 5).held) == ["p"]
    world.run(10, until=lambda: not world.held).run(0.5)
    assert "waited 600 s for Attached" in str(world.core.log.lines)
    assert not world.bound


@pytest.mark.parametrize("seed", range(6))
def test_after_random_faults_only_bound_pods_hold_devices_and_the_rest_can_be_had(seed):
    rng = random.Random(seed)
    world = DeviceWorld(3, 4, seed=seed).run(1)
    world.network.jitter = 0.5
    fates = [Fate(None, 1, NO_ANSWER), Fate(0.1, 1, NO_ANSWER), Fate(3, 1, NO_ANSWER)]
    fates += [Fate(None, reply=error(status)) for status in (403, 500)]
    world.network.rules.append(lambda _: rng.random() < 0.1 and rng.choice(fates))
    for step in range(25):
        name, options = f"j{step}", {"priority": rng.randrange(3)}
        jobs = [
            claimant(name, rng.randint(1, 3), **options),
            team(name, rng.randint(2, 4), **options),
            [claim(name), gang(name, 3, **using(name), **options)],
            pod(name, resources={BACKED: "2"}, **options),
        ]
        world.create(rng.choice(jobs)).run(rng.random() ** 3)
        fault = rng.random()
        if fault < 0.1:
            world.crash()
        elif fault < 0.3:
            world.stall(rng.choice([CLAIMS, kinds.POD]), 3)
        elif fault < 0.6 and (pods := world.all(kinds.POD)):
            world.delete(rng.choice(pods))
        world.run(rng.random() * 3)
    world.network.rules.clear()
    world.run(400)
    users = {each["name"] for held in world.all(CLAIMS) for each in consumers_of(held)}
    assert users == set(world.bound)
    assert all(consumers_of(world.get(CLAIMS, name)) for name in world.held)

    world.delete(world.all(kinds.POD)).create(team("last", 12)).run(30)
    assert world.running == {"last": 12}
    assert world.core.engine.queues.used("default", "deviceclass/gpu") == 12_000


@pytest.mark.parametrize("owner", ["Job", "ReplicaSet"])
def test_a_victims_replacement_does_not_take_its_claim_back(owner):
    own, low = claimant("low")
    world = DeviceWorld(1, 1, own, merge(low, owned_by(owner))).run(5)
    assert list(world.create(claimant("high", priority=1)).run(60).bound) == ["high"]
    assert len(world.sent("POST", "/eviction")) == 1
