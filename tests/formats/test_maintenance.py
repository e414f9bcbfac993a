"""NodeWindow objects and the `badNodes` settings."""

import math

import msgspec
import pytest

from gangline.formats import config, windows, wire
from gangline.model.errors import InvalidError
from gangline.model.maintenance import BadNodes, FailureRule
from tests.support.build import window

ODD = {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}


@pytest.mark.parametrize(
    ("spec", "field", "kept"),
    [
        ({"start": "soon"}, "spec.start", {"start": 0, "end": 200}),
        ({"end": 5}, "spec.end", {"start": 100, "end": math.inf}),
        ({"end": "1970-01-01T00:00:01Z"}, "spec.end", {"end": math.inf}),
        ({"end": "9999-12-31T23:59:59-10:00"}, "spec.end", {"end": math.inf}),
        ({"nodeNames": "n"}, "spec.nodeNames", {"names": frozenset()}),
        ({"nodeNames": []}, "spec", {"names": frozenset()}),
        ({"nodeSelector": {}}, "spec.nodeSelector", {}),
        ({"nodeSelector": {"rack": "a"}}, "spec.nodeSelector", {}),
        ({"nodeSelector": ODD}, "spec.nodeSelector.matchExpressions[0].values", {}),
        ({"leadTime": "1"}, "spec.leadTime", {"lead_seconds": None}),
        ({"queues": ["a"]}, "spec", {"queue": ""}),
    ],
)
def test_a_malformed_window_is_refused_by_field_and_fails_safe(spec, field, kept):
    manifest = window("w", 100, 200, "n", evict=True)
    body = msgspec.json.encode(manifest | {"spec": manifest["spec"] | spec})
    with pytest.raises(InvalidError) as error:
        windows.read(wire.decode(body, windows.WindowObject))
    assert str(error.value).startswith(f"{field}: ")
    salvaged = windows.salvage(body, error.value)
    expected = {"evict": False, "selector": None, "names": {"n"}} | kept
    assert {name: getattr(salvaged, name) for name in expected} == expected
    assert "malformed" in str(salvaged)


def test_a_window_with_no_spec_books_nothing():
    salvaged = windows.salvage(b'{"metadata": {"name": "w"}}', InvalidError("", "no spec"))
    assert (salvaged.names, salvaged.selector) == (frozenset(), None)


def test_the_settings_for_bad_nodes():
    text = b"badNodes: {conditions: [Xid, GpuHealthy=False], failures: {}, excludeFor: 1d}"
    assert config.read(text, "file")[0].bad_nodes == BadNodes(
        conditions=("Xid=True", "GpuHealthy=False"), failures=FailureRule(), exclude_seconds=86400
    )


@pytest.mark.parametrize(
    "section",
    [
        "{}",
        "{condition: [Xid]}",
        "{conditions: [Ready]}",
        "{conditions: [Xid=true]}",
        "{failures: {jobs: 1}}",
        "{failures: {within: 0s}}",
        "{conditions: [Xid], maxPercent: 101}",
        "{conditions: [Xid], excludeFor: ever}",
    ],
)
def test_a_bad_setting_is_named(section):
    with pytest.raises(InvalidError, match="badNodes"):
        config.read(f"badNodes: {section}".encode(), "file")
