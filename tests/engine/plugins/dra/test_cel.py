import subprocess
import sys

import pytest

from gangline.engine.plugins.dra import cel
from tests.support.dra import attribute, device, device_slice, read

MEMORY = "device.capacity['gpu.example.com'].memory"
VERSION = attribute("driverVersion")


def gpu(**more):
    attributes = {
        "model": "A100-SXM4",
        "index": 2,
        "healthy": True,
        "driverVersion": {"version": "1.2.3-rc.1+build"},
        "pci.example.com/root": "0000:00",
    }
    published = device_slice("n", [device("d", attributes | more, capacity={"memory": "80Gi"})])
    return read(published).devices[0]


def verdict(selector, device):
    return selector.evaluate(selector.content(device))[0]


@pytest.mark.parametrize(
    "expression",
    [
        "device.driver == 'gpu.example.com' && !device.allowMultipleAllocations",
        f"{attribute('model')}.lowerAscii().matches('a100')",
        f"{attribute('index')} in [0, 2] && {attribute('healthy')}",
        f"{attribute('index')} < 2.5",
        attribute("root", "pci.example.com") + " == '0000:00'",
        "device.attributes['unknown'].size() == 0 && !('unknown' in device.attributes)",
        "device.attributes[device.driver].index == 2",
        "device.attributes[['gpu.example.com'][0]].index == 2",
        "device.attributes['gpu.example.com']['index'] == 2",
        "device.attributes['gpu.example.com'].size() == 4",
        "device.attributes['gpu.example.com'].exists(name, name == 'model')",
        f"!has({attribute('absent')}) && !has({attribute('absent', 'unknown')})",
        "device.attributes['unknown'].?size.orValue(3) == 3",
        "device.attributes[?'unknown'].hasValue() == false",
        "cel.bind(gpu, device.attributes['gpu.example.com'], gpu.index == 2)",
        f"{attribute('absent')} == 1 || true",
        "\"device.attributes['x']\".size() == 22 // it's device.attributes[",
        "r'\\d['.size() == 3 && device.attributes['x'].size() == 0",
        f"{MEMORY} == quantity('81920Mi') && {MEMORY} != quantity('80G')",
        f"{MEMORY}.compareTo(quantity('1Ti')) == -1 && {MEMORY}.isGreaterThan(quantity('80G'))",
        f"{MEMORY}.add(1).sub(quantity('80Gi')).asInteger() == 1",
        "!quantity('1500m').isInteger() && quantity('1500m').asApproximateFloat() == 1.5",
        "isQuantity('1e3') && !isQuantity('1 GB') && sign(quantity('-1')) == -1",
        f"{VERSION} == semver('1.2.3-rc.1') && {VERSION}.isLessThan(semver('1.2.3'))",
        f"{VERSION}.isGreaterThan(semver('1.2.3-1')) && {VERSION}.minor() == 2",
        "semver('1.10.0').isGreaterThan(semver('1.9.0'))",
        "semver('v1.02', true) == semver('1.2.0') && !isSemver('v1.2') && isSemver('v1', true)",
        f"{attribute('model')}.find('[0-9]+') == '100' && 'a1b2'.findAll('[0-9]') == ['1', '2']",
        "'a1'.matches('^a[0-9]$') && !matches('a', 'b') && {'matches': 1}.matches == 1",
        "[1, 2].map(a, a > 1, [a, a].map(b, b + 1)) == [[3, 3]] && [2, 1].sortBy(a, a + 0)[0] == 1",
        "[1].transformList(i, v, v > 0, v + 1) == [2] && [1].all(i, v, v>i ? true : false)",
        "[1, 2].sum() == 3 && [1, 2].max() == 2 && [1, 2].isSorted() && sets.contains([1, 2], [2])",
    ],
)
def test_an_expression_holds_and_its_negation_does_not(expression):
    assert verdict(cel.selector(expression), gpu()) is True
    assert verdict(cel.selector(f"!({expression}\n)"), gpu()) is False


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        (f"{attribute('absent')} == 1", "absent"),
        (f"{attribute('absent', 'unknown')} == 1", "absent"),
        (attribute("index"), "not bool"),
        (f"{MEMORY} > quantity('1Gi')", "overload"),
        (f"{MEMORY}.compareTo(semver('1.0.0')) == 0", "expected a quantity"),
        ("quantity('lots') == quantity('1')", "not a quantity"),
        ("semver('1') == semver('1.0.0')", "not a semantic version"),
        ("device.driver ==", "Syntax error"),
        ("url('http://a').getHost() == 'a'", "url"),
        ("lists.range(200).all(a, lists.range(200).all(b, true))", "budget"),
        ("{1: 2}.transformMap(k, v, v).size() > 0", "transformMap"),
        ("lists.range(1000000).size() > 0", "cost limit"),
        ("lists.range(900).all(a, 'a'.matches('a{1,900}' + string(a)) || true)", "cost limit"),
        (f"lists.range(9000).all(a, {' && '.join(['a >= 0'] * 300)}) || true", "cost limit"),
        ("'a'.matches('(')", "no regular expression"),
        pytest.param("true" + " " * 20_000, "longer than", id="too long"),
    ],
)
def test_a_bad_expression_gives_its_error(expression, error):
    assert error in verdict(cel.selector(expression), gpu())


def test_devices_that_differ_only_in_what_an_expression_ignores_are_evaluated_once():
    selector = cel.selector(f"{attribute('index')} + 17 == 19")
    before = cel._evaluate.cache_info().misses
    assert all(verdict(selector, gpu(uuid=f"GPU-{i}")) is True for i in range(20))
    assert verdict(selector, gpu(index=3)) is False
    assert cel._evaluate.cache_info().misses == before + 2


def test_the_library_is_loaded_only_when_an_expression_is_met():
    check = (
        "import sys, gangline.engine.plugins.dra.cel; sys.exit('cel_expr_python' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}; {check}"], check=True
    )
