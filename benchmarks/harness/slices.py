"""Times work that is done in slices, between which the scheduler goes on."""

import time


def timed(work, finish=lambda result: result):
    """This returns `finish` of a generator's result, its CPU seconds, and its longest slice's."""
    times = [time.thread_time()]
    try:
        while True:
            next(work)
            times.append(time.thread_time())
    except StopIteration as end:
        result = finish(end.value)
    times.append(time.thread_time())
    return result, times[-1] - times[0], max(map(float.__sub__, times[1:], times))
