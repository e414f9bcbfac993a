import pytest

from tests.support.dra import allocated, ask, claim, device, device_slice, read


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (claim("c", ask(count=-1)), "spec.devices.requests[0].exactly.count"),
        (claim("c", ask(count="two")), "spec.devices.requests[0].exactly.count"),
        (claim("c", ask(count=2**31)), "at most 32"),
        (claim("c", ask(allocationMode="Some")), "exactly.allocationMode"),
        (claim("c", ask(selectors=[{"lua": {}}])), "exactly.selectors[0]"),
        (claim("c", ask(capacity={"memory": "1 GB"})), "capacity.requests[memory]"),
        (claim("c", []), "needs either exactly or firstAvailable"),
        (claim("c", constraints=[{"sameColour": True}]), "spec.devices.constraints[0]"),
        (claim("c", constraints=[{"matchAttribute": "numa"}]), "needs a domain"),
        (claim("c", config=[{"requests": ["r9"]}]), "config[0].requests: no request is named 'r9'"),
        (claim("c", [ask(name="a"), ask(name="a")]), "two are named 'r0/a'"),
    ],
)
def test_a_claim_that_we_cannot_use_names_the_field_and_still_holds_its_devices(manifest, field):
    value = read(allocated(manifest, "n", "gpu-0"))
    assert field in value.spec.problem
    assert [result.device[2] for result in value.allocation.results] == ["gpu-0"]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (device("d", capacity={"memory": "lots"}), "spec.devices[0].capacity[memory]"),
        (device("d", {"index": {"int": "one"}}), "spec.devices[0].attributes[index]"),
        (device("d", uses={"card": {"memory": -1}}), "spec.devices[0].consumesCounters[0]"),
    ],
)
def test_a_slice_with_a_bad_device_names_the_field_and_keeps_its_pool(bad, field):
    value = read(device_slice("n", [bad]))
    assert field in value.problem
    assert (value.pool[1], value.devices) == ("n", ())
