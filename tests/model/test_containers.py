import math
import random

import pytest

from gangline.model.containers import Cache, Slots, Timers, enlist, tally_in


@pytest.mark.parametrize("seed", range(5))
def test_timers_agree_with_a_plain_dictionary(seed):
    dice, timers, plain = random.Random(seed), Timers(), {}
    for now in range(2000):
        key, when = dice.randrange(20), now + dice.randrange(2000)
        if dice.random() < 0.4:
            timers.cancel(key)
            plain.pop(key, None)
        else:
            timers.set(key, when, f"{key:02}")
            plain[key] = min(when, plain.get(key, math.inf))
        due = sorted((at, key) for key, at in plain.items() if at <= now)
        assert list(timers.due(now)) == [key for _, key in due]
        plain = {key: at for key, at in plain.items() if at > now}
        assert timers.earliest() == min(plain.values(), default=math.inf)


def test_a_full_cache_drops_what_was_used_least_recently():
    cache = Cache(2)
    values = [cache.fetch(key, lambda turn=turn: turn) for turn, key in enumerate("abacab")]
    assert values == [0, 1, 0, 3, 0, 5]


def test_released_slots_are_reused_before_the_table_grows():
    sizes = []
    slots = Slots("", 1, sizes.append)
    assert [slots.take(key) for key in "abcdefgh"] == list(range(8))
    assert (slots.release("c"), slots.keys[2], slots.take("i"), sizes) == (2, "", 2, [8])
    assert (slots.take("j"), sizes) == (8, [8, 24])


@pytest.mark.parametrize("count", [enlist, tally_in])
def test_an_emptied_group_is_dropped(count):
    index = {}
    for key, sign in (("a", 1), ("b", 1), ("a", -1)):
        count(index, key, "member", sign)
    assert list(index) == ["b"]
