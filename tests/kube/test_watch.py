"""Answers that a real API server cannot be made to give on demand."""

import asyncio
import json
import time

import pytest

from gangline.formats import kinds
from gangline.kube import watch
from gangline.kube.watch import Reflector
from gangline.model.api import Change
from tests.cluster.network import asynchronous, running, until
from tests.kube.test_client import HANG_UP, SAY_NOTHING, scripted

A_LIST = [Change.LIST_STARTED, Change.LIST_FINISHED]


def answer(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def listing(version, items=(), more=""):
    position = {"resourceVersion": str(version), "continue": more}
    return answer(200, json.dumps({"metadata": position, "items": items}))


def objects(count, size=100):
    """Each takes `size` bytes."""
    return [{"a": "x" * (size - len('{"a": ""}'))}] * count


async def reflect(*answers):
    """The changes heard, and the request that follows these answers."""
    changes = []
    async with scripted(*answers, SAY_NOTHING) as (client, heard):
        reflector = Reflector(client, kinds.QUEUE, lambda kind, change, _: changes.append(change))
        async with running(reflector.run()):
            await until(lambda: sum(map(len, heard)) > len(answers))
    return changes, heard[-1][-1]


@asynchronous
async def test_overload_is_waited_out_without_another_list():
    started = time.monotonic()
    overloaded = answer(429, headers="Retry-After: 1\r\n")
    changes, last = await reflect(listing(7), answer(503), overloaded, listing(7))
    assert time.monotonic() - started >= 1
    assert changes == A_LIST
    assert "resourceVersion=7" in last


@asynchronous
async def test_a_store_restored_to_the_past_is_listed_again():
    changes, last = await reflect(listing(7), HANG_UP, listing(3), listing(3))
    assert changes == A_LIST * 2
    assert "resourceVersion=3" in last


@asynchronous
async def test_a_passing_404_does_not_empty_a_kind():
    changes, last = await reflect(listing(7), answer(404), answer(404), listing(9))
    assert changes == A_LIST * 2
    assert "resourceVersion=9" in last


@asynchronous
async def test_the_size_of_a_page_follows_that_of_the_objects_before_it():
    pages = objects(2, 2**12), objects(2, 2**17), objects(2, 100), []
    answers = [*(listing(7, page, "more") for page in pages), listing(7)]
    async with scripted(*answers) as (client, heard):
        await Reflector(client, kinds.QUEUE, lambda *_: None).list_once()
    limits = [int(line.partition("limit=")[2].replace("&", " ").split()[0]) for line in heard[0]]
    assert limits == [watch.FIRST_PAGE, 4096, 128, watch.LARGEST_PAGE, watch.FIRST_PAGE]


@asynchronous
async def test_a_list_that_failed_is_read_again_in_small_pages():
    first = listing(7, objects(2), "more")
    _, last = await reflect(first, answer(504), first)
    assert f"limit={watch.FIRST_PAGE}&continue" in last


@pytest.mark.parametrize(("cached", "watches"), [(9, 0), (5, 1)], ids=["fresh", "lagging"])
@asynchronous
async def test_a_long_list_from_the_cache_is_caught_up_before_anyone_relies_on_it(cached, watches):
    position = {"resourceVersion": "9", "continue": "more", "remainingItemCount": 10**5}
    missed = {"type": "ADDED", "object": {"metadata": {"resourceVersion": "9"}}}
    answers = [answer(200, json.dumps({"metadata": position})), listing(cached, objects(1))]
    answers += [listing(9), answer(200, json.dumps(missed) + "\n")] * watches
    changes = []
    async with scripted(*answers, SAY_NOTHING) as (client, heard):
        reflector = Reflector(client, kinds.POD, lambda kind, change, _: changes.append(change))
        caught_up = asyncio.create_task(reflector.catch_up())
        async with running(reflector.run()):
            await caught_up
    assert "NotOlderThan" in heard[0][1]
    assert changes == [A_LIST[0], Change.PUT, A_LIST[1], *[Change.PUT] * watches]


@asynchronous
async def test_other_work_gets_a_turn_within_a_page():
    changes, turns = [], []

    def sink(kind, change, body):
        if change is Change.LIST_STARTED:
            asyncio.get_running_loop().call_soon(lambda: turns.append(len(changes)))
        changes.append(change)

    async with scripted(listing(7, objects(1000))) as (client, _):
        await Reflector(client, kinds.QUEUE, sink).list_once()
    assert changes == [Change.LIST_STARTED, *[Change.PUT] * 1000, Change.LIST_FINISHED]
    assert turns[0] < 500


@pytest.mark.parametrize("error", [asyncio.CancelledError, Exception], ids=["cancelled", "failed"])
@asynchronous
async def test_a_list_that_ends_within_a_page_is_not_finished_and_leaves_no_request(error):
    changes = []

    def sink(kind, change, body):
        changes.append(change)
        if len(changes) == 550:
            if error is Exception:
                raise OSError("not the network's fault")
            reading.cancel()

    async with scripted(listing(7, objects(1000), "more"), SAY_NOTHING) as (client, _):
        reading = asyncio.create_task(Reflector(client, kinds.QUEUE, sink).list_once())
        with pytest.raises(error):
            await reading
        await until(lambda: "Reflector" not in repr(asyncio.all_tasks()))
    assert len(changes) < 1000
    assert Change.LIST_FINISHED not in changes
