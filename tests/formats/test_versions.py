import pytest

from tests.support import build, dra
from tests.support.scene import plan, reasons_of


def devices_of(result):
    bindings = sorted(result.bindings, key=lambda binding: binding.pod)
    return [each["id"].rpartition("/")[2] for binding in bindings for each in binding.devices]


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1alpha3"])
def test_a_taint_rule_keeps_its_device_back(version):
    result = plan(
        build.node("n"),
        dra.device_class(),
        dra.device_slice("n", 2),
        dra.in_version(version, dra.taint_rule("bad", device="gpu-0")),
        [[dra.claim(name), build.pod(name, **dra.using(name))] for name in "pq"],
    )
    assert (devices_of(result), list(reasons_of(result)), result.notes) == (["gpu-1"], ["q"], [])


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1", "v1alpha3"])
def test_every_layout_of_claims_and_slices_gives_the_same_devices(version):
    sizes = [dra.device(f"gpu-{i}", capacity={"memory": f"{i + 1}Gi"}) for i in range(3)]
    large = f"device.capacity['{dra.DRIVER}'].memory.isGreaterThan(quantity('1Gi'))"
    manifests = (
        dra.device_class(),
        dra.device_slice("n", sizes),
        dra.template("t", dra.ask(large, count=2)),
        dra.claim("c", [dra.ask("false"), dra.ask()]),
    )
    result = plan(
        build.node("n"),
        [dra.in_version(version, each) for each in manifests],
        build.pod("p", **dra.using(templates=["t"])),
        build.pod("q", **dra.using("c")),
    )
    assert devices_of(result) == ["gpu-1", "gpu-2", "gpu-0"]
