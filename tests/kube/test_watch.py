"""Answers that a real API server cannot be made to give on demand."""

import json
import time

from gangline.formats import kinds
from gangline.kube.watch import Reflector
from gangline.model.api import Change
from tests.cluster.network import asynchronous, running, until
from tests.kube.test_client import HANG_UP, SAY_NOTHING, scripted

A_LIST = [Change.LIST_STARTED, Change.LIST_FINISHED]


def answer(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def listing(version):
    return answer(200, json.dumps({"metadata": {"resourceVersion": str(version)}, "items": []}))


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
