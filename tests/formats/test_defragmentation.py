"""How the configuration turns defragmentation on."""

import pytest

from gangline.formats import config
from gangline.model.errors import InvalidError
from gangline.model.runs import Defragmentation

ACTIONS = "actions: allocate, backfill"
RESCHEDULING = "\ntiers: [{plugins: [{name: rescheduling, arguments: {interval: 5m}}]}]"


def read(text):
    return config.read(text.encode(), "f")


@pytest.mark.parametrize(
    ("text", "on"),
    [
        ("", False),
        ("\ndefragmentation: {}", True),
        ("\ndefragmentation: {}\nqueueDefaults: {defragment: false}", False),
        (f", shuffle{RESCHEDULING}", True),
        (RESCHEDULING, False),
        (", shuffle", False),
    ],
)
def test_it_is_off_until_set(text, on):
    assert read(ACTIONS + text)[0].rules.defragment is on


def test_the_limits_are_read():
    text = "defragmentation: {podsPerHour: 5, cooldown: 1d, maxLostWork: 30m, holdTime: 90s}"
    assert read(text)[0].defragmentation == Defragmentation(
        pods_per_hour=5, cooldown_seconds=86400, max_lost_seconds=1800, hold_seconds=90
    )


@pytest.mark.parametrize(
    "setting", ["podsPerHour: 0", "cooldown: 0s", "maxLostWork: soon", "holdTime: 0", "rate: 1"]
)
def test_a_bad_limit_is_refused_by_name(setting):
    with pytest.raises(InvalidError, match=setting.partition(":")[0]):
        read(f"defragmentation: {{{setting}}}")


def test_what_differs_from_volcanos_rescheduling_is_warned_of():
    warnings = "\n".join(read(f"{ACTIONS}, shuffle{RESCHEDULING}")[1])
    assert "it does not balance load" in warnings
    assert "plugin rescheduling: argument interval is not supported" in warnings
