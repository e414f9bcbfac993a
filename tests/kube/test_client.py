"""What a healthy API server never does, played by a scripted server on loopback."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import pytest

from gangline.kube import client as client_module
from gangline.kube.client import Client
from gangline.kube.credentials import Credentials
from gangline.model import api
from gangline.model.api import Reply, Request
from tests.cluster.network import asynchronous

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
HANG_UP, SAY_NOTHING = None, b""
WRITE = Request("DELETE", "/x")


@asynccontextmanager
async def scripted(*answers, prefix=""):
    """A client, and the request lines that the server heard, by connection."""
    answers, heard = list(answers), []

    async def serve(reader, writer):
        heard.append(lines := [])
        with suppress(EOFError, OSError, asyncio.CancelledError):
            while True:
                lines.append((await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[0].decode())
                if (answer := answers.pop(0)) is HANG_UP:
                    break
                writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{prefix}"
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        credentials = Credentials(url, "default", tls, None, None, "", None, False, None)
        async with Client(credentials) as client:
            yield client, heard


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(HANG_UP, id="hung up on"),
        pytest.param(SAY_NOTHING, id="ignored"),
        pytest.param(OK[:-1], id="answered in part"),
        pytest.param(b"SSH-2.0\r\n", id="answered in another protocol"),
    ],
)
@asynchronous
async def test_a_write_is_never_repeated_and_its_connection_is_dropped(answer, monkeypatch):
    monkeypatch.setattr(client_module, "WRITE_TIMEOUT", 0.3)
    async with scripted(OK, answer, OK) as (client, heard):
        statuses = [(await client.send(r)).status for r in (api.get("/"), WRITE, api.get("/"))]
    assert statuses == [200, 0, 200]
    assert heard == [["GET / HTTP/1.1", "DELETE /x?timeout=12s HTTP/1.1"], ["GET / HTTP/1.1"]]


@asynchronous
async def test_a_cancelled_request_leaves_no_answer_for_the_next():
    async with scripted(SAY_NOTHING, OK) as (client, heard):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.send(WRITE), 0.2)
        assert await client.send(WRITE) == Reply(200, b"ok")
    assert len(heard) == 2


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (b"HTTP/1.1 429 No\r\nretry-after: 3\r\nContent-Length: 1\r\n\r\n!", Reply(429, b"!", 3)),
        (b"HTTP/1.1 302 Go\r\nLocation: /y\r\nContent-Length: 0\r\n\r\n", Reply(302)),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, Reply(200, b"ok")),
    ],
    ids=["overload says how long", "a redirect is not followed", "an interim answer is skipped"],
)
@asynchronous
async def test_an_answer_is_passed_on_as_it_came(answer, reply):
    async with scripted(answer, OK) as (client, _):
        assert await client.send(WRITE) == reply
        assert await client.send(WRITE) == Reply(200, b"ok")


@asynchronous
async def test_a_path_follows_the_servers_prefix_and_stays_one_line():
    async with scripted(OK, prefix="/clusters/a") as (client, heard):
        await client.send(api.get("/pods/é b\r\nX: y?limit=1&continue=a%3D"))
    assert heard == [["GET /clusters/a/pods/%C3%A9%20b%0D%0AX:%20y?limit=1&continue=a%3D HTTP/1.1"]]


@asynchronous
async def test_a_timeout_closes_the_idle_connections_and_silent_watches_of_every_fork():
    watch = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with (
        scripted(watch, OK, SAY_NOTHING, OK) as (client, heard),
        client.fork() as fork,
        fork.stream("/watch", 5) as chunks,
    ):
        await fork.send(api.get("/"))
        assert (await client.send(WRITE, seconds=0.1)).status == 0
        with pytest.raises(ConnectionError, match="another request timed out"):
            await anext(chunks)
        await fork.send(api.get("/"))
    assert [len(lines) for lines in heard] == [1, 1, 1, 1]


@asynchronous
async def test_a_write_is_not_sent_if_the_right_to_it_ended_while_connecting():
    async with scripted(OK) as (client, heard):
        rights = ["to write"]
        asyncio.get_running_loop().call_soon(rights.clear)
        assert (await client.send(WRITE, allowed=lambda: bool(rights))).status == 0
        await client.send(api.get("/"))
    assert heard == [[], ["GET / HTTP/1.1"]]


@asynchronous
async def test_many_reads_at_once_open_few_connections_at_a_time(monkeypatch):
    connect, opening, most = client_module.connect, 0, 0

    async def counted(credentials):
        nonlocal opening, most
        most = max(most, opening := opening + 1)
        await asyncio.sleep(0.01)
        opening -= 1
        return await connect(credentials)

    monkeypatch.setattr(client_module, "connect", counted)
    async with scripted(*[OK] * 30) as (client, _):
        replies = await asyncio.gather(*(client.send(api.get("/x")) for _ in range(30)))
    assert (most, {reply.status for reply in replies}) == (4, {200})
