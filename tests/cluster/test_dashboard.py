"""The dashboard of a real `gangline run`, in headless Chromium."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect, sync_playwright

from gangline.sandbox.processes import free_port
from tests.cluster.support import GANGLINE, environment
from tests.support import cards
from tests.support.build import GPU, gang, hypernode, nodes, pod, queue

MARKUP = "<img src=x onerror=alert(1)><h3>bold"

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """The test fails if the page logs an error, as it does for whatever its policy blocks."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        assert os.environ.get("CI") != "true", "chromium is not installed"
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        yield page
    assert errors == []


def test_the_page_follows_the_cluster_and_keeps_text_as_text(cluster, scheduler, page):
    shared = cards.node("a", [cards.card("GPU-1", type=MARKUP)])
    racks = hypernode("r0", 1, nodes=["a"]), hypernode("r1", 1, nodes=["n0", "n1"])
    cluster.create(shared, nodes(2), racks, queue("research", capability={GPU: 16}))
    cluster.create([gang(name, 2, gpus=8, spec={"queue": "research"}) for name in ("one", "two")])
    cluster.create(pod("grouped", group=MARKUP), pod("queued", queue=MARKUP))
    cluster.create(
        cards.pod("half", memory=8192, on="a", holds="GPU-1,NVIDIA,8192,0:;", queue=MARKUP)
    )
    url, requested = scheduler().dashboard.url, []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)

    waiting = page.locator("#waiting")
    expect(page.locator("#mode")).to_have_text("scheduling")
    expect(page.locator("#totals")).to_contain_text("97%of 17 GPUs allocated")
    expect(page.locator("#queues")).to_contain_text(f"16 of 16 {GPU}")
    expect(page.locator("#decisions")).to_contain_text("default/one")
    expect(waiting.locator("li", has_text="default/two")).to_contain_text("QueueQuota")
    expect(waiting).to_contain_text(f"default/{MARKUP}")
    expect(waiting).to_contain_text(f"queue {MARKUP} does not exist")
    expect(page.locator("#legend")).to_contain_text(MARKUP)
    page.locator("#map").click(position={"x": 8, "y": 24})
    expect(page.locator("#tip")).to_contain_text("default/half")
    expect(page.locator("#node")).to_contain_text(f"GPU-1 · {MARKUP}default/half50%")
    expect(page.locator("h3, body img[src=x]")).to_have_count(0)

    for name in ("one-0", "one-1"):
        cluster.delete("Pod", name)
    expect(page.locator("#decisions")).to_contain_text("default/two")
    expect(waiting).not_to_contain_text("default/two")
    page.fill("#filter", "queued")
    expect(waiting.locator("li")).to_have_count(1)
    cluster.create([pod(f"sweep-{i}", gpus=9) for i in range(6)])
    page.fill("#filter", "")
    expect(waiting).to_contain_text("and 3 more like it")
    page.fill("#filter", "sweep-5")
    expect(waiting.locator("li")).to_contain_text(["default/sweep-5"])
    assert all(each.startswith(url) for each in requested)


def test_it_answers_only_reads_of_its_own_names(scheduler):
    running = scheduler()

    def ask(host, method="GET", port=running.dashboard.port):
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request(method, "/api/state", headers={"Host": host})
        with connection.getresponse() as response:
            return response

    for host in ("localhost:9000", "127.0.0.1", "[::1]:8090"):
        assert "default-src 'none'" in ask(host).headers["Content-Security-Policy"]
    for host in ("other.example:8090", "localhost.example", "127.0.0.1.example", ""):
        assert ask(host).status == 403
    assert ask("localhost", "POST").status == 405
    assert ask("localhost", port=running.http.port).status == 404


def test_a_busy_port_stops_it_only_if_that_port_was_asked_for(cluster):
    command = [*GANGLINE, "run", "--kubeconfig", str(cluster.kubeconfig), "--no-leader-elect"]
    command += ["--listen-address", f"127.0.0.1:{free_port()}"]
    with socket.socket() as taken:
        with suppress(OSError):  # if something else has it, it is just as busy
            taken.bind(("127.0.0.1", 8090))
            taken.listen()
        cluster.create(nodes(1), pod("a"))
        running = cluster.plane.processes.start("gangline", command, environment())
        cluster.cleanup.callback(running.kill)
        cluster.wait_bound(1)
        assert "no dashboard" in running.log()
        running.kill()
        asked = [*command, "--dashboard-address", "127.0.0.1:8090"]
        done = subprocess.run(asked, env=environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "error: --dashboard-address" in done.stderr
