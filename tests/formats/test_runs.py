import pytest

from gangline.formats import config, wire
from gangline.model.errors import InvalidError
from gangline.model.runs import RunRules


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("3d", 72),
        ("1.5d", 36),
        ("1d12h30m", 36.5),
        ("48:00:00", 48),
        ("0:30:00", 0.5),
        ("2-00:00:00", 48),
        ("1-12:15:00", 36.25),
        (" 90m ", 1.5),
        ("0", 0),
    ],
)
def test_run_times(text, hours):
    assert wire.run_time(text, "field") == hours * 3600


@pytest.mark.parametrize(
    "text", ["", "3", "d", "3dd", "-1h", "1:00", "1:60:00", "2-", "9" * 99 + "d"]
)
def test_what_is_no_run_time_is_refused_by_field(text):
    with pytest.raises(InvalidError, match=r"field: .* is not a duration such as"):
        wire.run_time(text, "field")


def test_queue_defaults_are_read_as_people_write_them():
    text = (
        b"queueDefaults: {maxRunTime: 48:00:00, minRunTime: 0, spareNodes: 2, opportunistic: true}"
    )
    policy, _ = config.read(text, "file")
    assert policy.rules == RunRules(max_run_seconds=172800, spare_nodes=2, opportunistic=True)


@pytest.mark.parametrize("setting", ["maxRuntime: 3d", "maxRunTime: 3", "spareNodes: -1"])
def test_a_bad_queue_default_is_named(setting):
    with pytest.raises(InvalidError, match=f"queueDefaults.{setting.partition(':')[0]}"):
        config.read(f"queueDefaults: {{{setting}}}".encode(), "file")
