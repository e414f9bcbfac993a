from datetime import datetime

import pytest

from gangline.formats import cron
from gangline.model.errors import InvalidError


def at(text):
    return datetime.fromisoformat(f"2027-{text}+00:00").timestamp()


@pytest.mark.parametrize(
    ("schedule", "zone", "last", "runs"),
    [
        ("@daily", None, "01-01T00:00", ["01-02T00:00", "01-03T00:00"]),
        ("@every 1h30m", None, "01-01T00:07", ["01-01T01:37", "01-01T03:07"]),
        ("0 9 ? * MON-FRI", "Asia/Tokyo", "01-01T00:00", ["01-04T00:00"]),
        pytest.param("0 0 */20 * 1", None, "01-12T00:00", ["01-18T00:00", "01-21T00:00"], id="or"),
        pytest.param(
            "30 2 * * *", "Europe/Paris", "03-27T12:00", ["03-28T01:00", "03-29T00:30"], id="gap"
        ),
        pytest.param(
            "30 2 * * *", "Europe/Paris", "10-30T12:00", ["10-31T00:30", "11-01T01:30"], id="fold"
        ),
    ],
)
def test_when_it_runs(schedule, zone, last, runs):
    schedule, last = cron.read(schedule, zone), at(last)
    for run in map(at, runs):
        for now in (last, last + 2400, run - 0.5):
            assert (schedule.due(last, now), schedule.next_after(last, now)) == (None, run)
        assert schedule.due(last, run) == schedule.due(last, run + 59.5) == run
        last = run


@pytest.mark.parametrize(
    ("schedule", "zone", "complaint"),
    [
        ("", None, "five fields"),
        ("0 * * * * *", None, "five fields"),
        ("0 0 30 2 *", None, "bad day-of-month"),
        ("² * * * *", None, "bad minute"),
        ("*/0 * * * *", None, "bad minute"),
        ("CRON_TZ=UTC 0 * * * *", None, "use spec.timeZone"),
        ("@every 10s", None, "once a minute"),
        *(("@daily", zone, "spec.timeZone") for zone in ("", "Local", "Europe", "../x", "A/B")),
    ],
)
def test_what_is_refused(schedule, zone, complaint):
    with pytest.raises(InvalidError, match=complaint):
        cron.read(schedule, zone)
