import random

from gangline.model.numa import Layout, NumaAsk, NumaPolicy


def test_room_is_what_pinning_one_pod_after_another_gives():
    rng = random.Random(0)
    for _ in range(400):
        sizes = (rng.choice((8, 24)),) * rng.choice((1, 2, 4))
        layout = Layout(rng.choice((NumaPolicy.SINGLE, NumaPolicy.RESTRICTED)), sizes, sizes)
        free = left = tuple(rng.randint(0, size) for size in sizes)
        cpus = tuple(rng.choice((1, 1, 2, 3, 10)) for _ in range(rng.randint(1, 3)))
        ask, pods = NumaAsk(cpus, rng.choice((0, 0, 5))), 0
        while left := layout.pin(left, ask):
            pods += 1
        assert layout.room(free, ask) == pods, (layout, free, ask)
