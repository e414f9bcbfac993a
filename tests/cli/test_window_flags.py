"""The times and selectors of `gangline window create`."""

import time

import pytest

from gangline.cli import window_flags
from gangline.formats import wire
from gangline.model.errors import InvalidError

NOW = wire.moment("2026-03-26T12:00:00Z", "")  # a Thursday; the clocks change on Sunday


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("start", "end", "length", "expected"),
    [
        ("now", "", "90m", ("26T12:00", "26T13:30")),
        ("+2h", "+1d", "", ("26T14:00", "27T14:00")),
        ("in 1d", "", "4:00:00", ("27T12:00", "27T16:00")),
        ("22:00", "6:00", "", ("26T21:00", "27T05:00")),
        ("08:00", "", "1h", ("27T07:00", "27T08:00")),
        ("Tomorrow 18:00", "", "1h", ("27T17:00", "27T18:00")),
        ("sat 08:00", "Monday 08:00", "", ("28T07:00", "30T06:00")),
        ("2026-03-27 10:00", "2026-03-27T10:00:00Z", "", ("27T09:00", "27T10:00")),
    ],
)
def test_times(start, end, length, expected):
    spec = window_flags.times(start, end, length, NOW)
    assert (spec["start"], spec["end"]) == tuple(f"2026-03-{each}:00Z" for each in expected)


@pytest.mark.parametrize(
    ("start", "end", "length", "field"),
    [
        ("soon", "", "1h", "--start"),
        ("someday 08:00", "", "1h", "--start"),
        ("25:00", "", "1h", "--start"),
        ("now", "", "", "--end"),
        ("now", "+1h", "1h", "--end"),
        ("now", "", "4", "--for"),
        ("now", "", "0", "--for"),
        ("now", "", "99999d", "--for"),
        ("2026-01-01", "2026-01-02", "", "--end"),
        ("9999-12-31", "08:00", "", "--"),
    ],
)
def test_a_bad_time_is_refused_by_flag(start, end, length, field):
    with pytest.raises(InvalidError, match=f"^{field}"):
        window_flags.times(start, end, length, NOW)


def test_selectors_are_kubectls():
    spec = window_flags.nodes(["a, b", "a"], "x.io/a=1,b != 2, c in (3, 4),d,!e", False)
    assert spec["nodeNames"] == ["a", "b"]
    assert [tuple(each.values()) for each in spec["nodeSelector"]["matchExpressions"]] == [
        ("x.io/a", "In", ["1"]),
        ("b", "NotIn", ["2"]),
        ("c", "In", ["3", "4"]),
        ("d", "Exists"),
        ("e", "DoesNotExist"),
    ]


@pytest.mark.parametrize(
    ("names", "selector", "every"), [([], "", False), (["a"], "", True), ([], "a=b,", False)]
)
def test_unclear_nodes_are_refused(names, selector, every):
    with pytest.raises(InvalidError):
        window_flags.nodes(names, selector, every)
