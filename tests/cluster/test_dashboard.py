"""The dashboard of a real `gangline run` in headless Chromium, beside what the API server says."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from gangline.formats import kinds
from gangline.model import api
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.control_plane import API_SERVER
from gangline.sandbox.processes import free_port
from tests.cluster.support import GANGLINE, Cluster, Scheduler, environment
from tests.support import cards, dra
from tests.support.build import GPU, gang, hypernode, node, nodes, pod, priority_class, queue
from tests.support.workloads import owned, template

MARKUP = "<img src=x onerror=alert(1)><blink>#?%"
PHONE = {"width": 375, "height": 667}
MODEL = "nvidia.com/gpu.product"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        assert os.environ.get("CI") != "true", "chromium is not installed"
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tabs(browser):
    """The test fails if a page asks another host or logs an error, as for a breach of its CSP."""
    errors = []
    with browser.new_context(has_touch=True) as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda said: said.type == "error" and errors.append(said.text))
        ours = ("http://127.0.0.1:", "file:")
        context.on("request", lambda sent: sent.url.startswith(ours) or errors.append(sent.url))
        yield context
    assert [error for error in errors if "net::ERR_" not in str(error)] == []


@pytest.fixture
def page(tabs):
    return tabs.new_page()


def visit(page, running, view=""):
    page.goto(f"{running.dashboard.url}/#/{view}")
    return page


def says(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)


def rows(page, selector, text):
    return page.locator(f"{selector} :is(li, tbody tr)", has_text=text)


def gpus_bound(cluster):
    """By node, for pods that ask for whole cards."""
    held = {}
    for each in cluster.list("pods", fields="spec.nodeName!="):
        name, limits = (
            each["spec"]["nodeName"],
            each["spec"]["containers"][0]["resources"]["limits"],
        )
        held[name] = held.get(name, 0) + int(limits[GPU])
    return held


def deny(cluster, subresource, body):
    """This returns once the API server refuses `body` on that subresource of the pod "probe"."""
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": subresource}}
    rule = {"apiGroups": [""], "apiVersions": ["*"], "resources": [f"pods/{subresource}"]}
    spec = {"matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE"]}]}}
    spec["validations"] = [{"expression": "false", "message": f"no {subresource} today"}]
    binding = {"policyName": subresource, "validationActions": ["Deny"]}
    cluster.create(
        head | {"kind": "ValidatingAdmissionPolicy", "spec": spec},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
        pod("probe", schedulerName="nobody"),
    )
    path = f"{kinds.POD.path('default', 'probe', subresource)}?dryRun=All"
    request = api.post(path, body | {"metadata": {"name": "probe"}})
    cluster.wait_until(lambda: "today" in cluster.send(request).message)
    cluster.delete("Pod", "probe")


def test_a_gang_that_is_submitted_three_times_is_three_rows(cluster, scheduler, page, tmp_path):
    cluster.create(nodes(2))
    running = scheduler("--history", tmp_path / "history.db")
    group, *members = gang("again", 2, gpus=8)
    cluster.create(group)
    for _ in range(3):
        cluster.create(members)
        for name in cluster.wait_bound(2):
            cluster.delete("Pod", name)
    placed = rows(visit(page, running), "#decisions", "placed")
    expect(placed).to_have_text([re.compile("^default/again.*[^0-9]?2 pods placed$")] * 3)
    decided = running.dashboard.call(api.get("/api/state"))["decisions"]
    assert [(each["job"], each["pods"]) for each in decided] == [("default/again", 2)] * 3


def test_what_the_api_server_refuses_is_shown_as_refused(cluster, scheduler, page):
    cluster.create(nodes(1), priority_class("high", 9), gang("low", 8, gpus=1))
    running = scheduler()
    before = cluster.wait_bound(8)
    deny(cluster, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})
    cluster.create(pod("urgent", gpus=8, priorityClassName="high"))
    visit(page, running)
    refusal = "eviction for default/urgent refused.*no eviction today"
    expect(rows(page, "#decisions", "refused")).to_have_text(
        [re.compile(f"^default/low.*{refusal}")]
    )
    expect(rows(page, "#waiting", "default/urgent")).to_contain_text("no eviction today")

    deny(cluster, "binding", {"target": {"name": "n0"}})
    cluster.create(gang("barred", 2, cpu=1))
    expect(rows(page, "#decisions", "barred")).to_have_text([re.compile("not placed.*no binding")])
    expect(rows(page, "#decisions", re.compile("pods? placed|evicted"))).to_have_text(
        [re.compile("^default/low.*8 pods placed$")]
    )
    assert cluster.bound() == before
    assert not any("deletionTimestamp" in each["metadata"] for each in cluster.list("pods"))


def test_each_victim_finds_when_for_whom_and_why_after_a_restart(
    cluster, scheduler, controllers, page, tmp_path
):
    def submit(name, **options):
        spec = {"template": template(restartPolicy="Never")}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}
        cluster.create(owned(pod(f"{name}-x7k2p", **options), cluster.create(job)))

    cluster.create(nodes(2), priority_class("high", 9), queue("owed", deserved={GPU: 8}))
    history = "--history", tmp_path / "history.db"
    running = controllers(*history)
    victims = [f"small-{i}" for i in range(8)]
    for name in victims:
        submit(name, gpus=1, nodeSelector={"kubernetes.io/hostname": "n0"})
    cluster.wait_bound(8)
    submit("borrower", gpus=8, priorityClassName="high")
    cluster.wait_bound(9)

    visit(page, running).fill("#filter", "small-3")
    assert all(
        each["metadata"]["name"].startswith("podgroup-") for each in cluster.list("podgroups")
    )
    expect(rows(page, "#jobs", "")).to_have_text([re.compile("^default/small-3 JobRunning")])

    cluster.start_kubelets()
    submit("urgent", gpus=8, priorityClassName="high")
    cluster.wait_until(lambda: "urgent-x7k2p" in cluster.bound())
    submit("owner", gpus=8, queue="owed", nodeSelector={"kubernetes.io/hostname": "n1"})
    cluster.wait_until(lambda: "owner-x7k2p" in cluster.bound())
    assert set(cluster.bound()) == {"urgent-x7k2p", "owner-x7k2p"}
    running.stop()
    running.kill()
    says(page, "#notice", re.compile(r"does not answer\. What you see is \d+ (s|min) old"))

    running = scheduler(*history)
    causes = dict.fromkeys(victims, "for default/urgent: its priority 0 is below 9")
    causes["borrower"] = "for default/owner: queue owed reclaims its share from queue default"
    visit(page, running, "activity?kind=Evicted")
    for name, cause in causes.items():
        expect(rows(page, "#decisions", f"default/{name}")).to_contain_text(
            f"1 pod evicted {cause}"
        )
    page.fill("#filter", "small-7")
    page.click("#ended a")
    evicted = page.locator("#timeline .evicted")
    expect(evicted).to_contain_text(re.compile("for default/urgent.*priority 0 is below 9.* on n0"))
    expect(evicted.locator("time")).to_have_text(re.compile(r"\d+ [A-Z][a-z]+,? \d\d:\d\d"))
    evicted.locator("a", has_text="default/urgent").click()
    says(page, "#placement", cluster.bound()["urgent-x7k2p"])
    says(page, "#timeline .started", "1 pod on n0")


def test_the_page_says_how_old_its_data_is_and_why(cluster, scheduler, tabs):
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    lease["metadata"] = {"name": "gangline", "namespace": ACCOUNT[0]}
    cluster.create(
        nodes(1), lease | {"spec": {"holderIdentity": "x", "leaseDurationSeconds": 9999}}
    )
    account = {"kubeconfig": cluster.plane.service_account_kubeconfig(*ACCOUNT), "wait": False}
    replicas = {
        "standby": scheduler(leader_elect=True, **account),
        "shadow": scheduler("--shadow", **account),
        "scheduling": scheduler(**account),
    }
    pages = {}
    for mode, running in replicas.items():
        running.wait_ready()
        pages[mode] = visit(tabs.new_page(), running)
        expect(pages[mode].locator("#mode")).to_have_text(mode)

    cluster.plane.kill(API_SERVER)
    restarted = scheduler(leader_elect=True, **account)
    for page in pages.values():
        expect(page.locator("#mode.bad")).to_have_text("out of date")
        says(page, "#notice", re.compile(r"is \d+ s old\.the API server does not answer: .+"))
        says(page, "#totals", "of 8 GPUs")
    cluster.wait_until(lambda: restarted.dashboard.answers("/"))
    page = visit(tabs.new_page(), restarted)
    says(page, "#notice", re.compile("has not loaded.*not loaded: pods: .+"))
    expect(page.locator("#totals")).to_have_count(0)

    cluster.plane.start(API_SERVER)
    for mode, page in pages.items():
        expect(page.locator("#mode")).to_have_text(mode)


def test_without_a_right_it_says_what_readyz_says(cluster, scheduler, page):
    nobody = cluster.plane.service_account_kubeconfig("default", "nobody")
    running = scheduler(kubeconfig=nobody, wait=False)
    cluster.wait_until(lambda: running.dashboard.answers("/"))

    def about_pods():
        lines = running.get("/readyz").body.decode().splitlines()
        return [line for line in lines if line.startswith("not loaded: pods: ")]

    [line] = cluster.wait_until(about_pods)
    assert "forbidden" in line
    says(visit(page, running), "#notice", line)
    expect(page.locator("#mode")).to_have_text("loading")


def test_totals_stay_true_when_a_node_or_a_parent_queue_goes(cluster, scheduler, page):
    cluster.create(nodes(3), queue("org"), queue("team", parent="org"), gang("huge", 9, gpus=8))
    cluster.create([pod(f"p{i}", gpus=7, queue="team") for i in range(3)])
    running = scheduler()
    cluster.wait_bound(3)
    says(visit(page, running), "#waiting", "hold only 3")
    cluster.delete("Node", "n2")
    cluster.patch("Queue", "team", {"spec": {"parent": "nowhere"}})
    held, left = gpus_bound(cluster), len(cluster.list("nodes"))
    says(page, "#waiting", f"hold only {left}")
    in_all, gone = sum(held.values()), held["n2"]
    says(page, "#totals", f"{(in_all - gone) / (8 * left):.0%}of {8 * left} GPUs allocated")
    says(page, "#totals", f"{gone}more held on deleted nodes")
    expect(rows(page, "#queues", "root")).to_contain_text(f"{in_all} of {8 * left + gone} GPUs")
    broken = re.compile(f"^teamBroken{in_all} GPUs.*parent nowhere is missing")
    expect(rows(page, "#queues", "team")).to_have_text(broken)
    says(visit(page, running, "node/n2"), "#node", "does not exist, but pods are bound to it")


def _shared_cards():
    def holder(name, card, memory, cores, **options):
        holds = f"GPU-{card},NVIDIA,{memory},{cores}:;"
        return cards.pod(name, memory=memory, cores=cores, on="shared", holds=holds, **options)

    three = [cards.card(f"GPU-{name}", 81920, type=MARKUP) for name in ("mixed", "slots")]
    three.append(cards.card("GPU-sick", health=False))
    shares = {"first": (57344, 10), "second": (8192, 70), "third": (8192, 10)}
    return [
        cards.node("shared", three),
        [holder(name, "mixed", *share) for name, share in shares.items()],
        [holder(f"tiny-{i}", "slots", 1024, 0) for i in range(10)],
    ]


def _claimed_cards():
    taint = {"key": "example.com/hot", "effect": "NoSchedule"}
    devices = [dra.device("gpu-0"), dra.device("gpu-1", taints=[taint])]
    classes = dra.device_class(), dra.device_class("gpu-too")
    users = [pod(f"user-{i}", queue="claims", **dra.using("one")) for i in range(3)]
    supply = node("dra", gpus=0), dra.device_slice("dra", devices), classes
    return [queue("claims"), supply, dra.claim("one"), users]


def _racks_and_queues():
    h100 = {"nodeSelector": {MODEL: "H100"}}
    racks = hypernode("r0", 1, nodes=["h0", "h1"]), hypernode("r1", 1, nodes=["h2", "h3"])
    queues = queue("org"), queue("research", parent="org", capability={GPU: 24})
    return [
        nodes(4, "h", labels={MODEL: "H100"}),
        nodes(300, labels={MODEL: "A100"}),
        node("tainted", taints=[{"key": "repair", "effect": "NoSchedule"}]),
        [racks, queues, queue("idle", deserved={GPU: 608})],
        gang("train", 3, gpus=8, spec={"queue": "research"}, on=["h0", "h1", "h2"]),
        gang("train-v2", 1, gpus=8, on=["h3"]),
        gang("next", 1, gpus=8, spec={"queue": "research"}, **h100),
        [[queue(f"q{i}"), pod(f"p{i}", gpus=8, queue=f"q{i}", on=f"n{i}")] for i in range(12)],
        [pod("grouped", group=MARKUP), pod("queued", queue=MARKUP)],
        [pod(f"sweep-{i}", gpus=9) for i in range(6)],
    ]


@pytest.fixture(scope="class")
def busy(control_plane, checkpoint, tmp_path_factory):
    cluster, history = Cluster(control_plane), tmp_path_factory.mktemp("busy") / "history.db"
    with cluster.cleanup:
        cluster.cleanup.callback(checkpoint.restore)
        cluster.create(_shared_cards(), _claimed_cards(), _racks_and_queues())
        kubeconfig = control_plane.service_account_kubeconfig(*ACCOUNT)
        running = Scheduler(control_plane, ["--history", history], kubeconfig, False)
        cluster.cleanup.callback(running.stop)
        running.wait_ready()
        cluster.wait_until(lambda: {"user-0", "user-1", "user-2"} <= cluster.bound().keys())
        yield cluster, running


class TestOneBusyCluster:
    """These tests only look, so they share it."""

    def test_a_shared_card_shows_its_memory_cores_and_slots(self, busy, page):
        visit(page, busy[1], "node/shared")
        mixed, slots = rows(page, "#cards", "GPU-mixed"), rows(page, "#cards", "GPU-slots")
        expect(mixed).to_contain_text("90% of memory90% of cores3 of 10 slots")
        expect(slots).to_contain_text("full13% of memory0% of cores10 of 10 slots")
        racks = dict(busy[1].dashboard.call(api.get("/api/state"))["racks"])
        assert next(cells[::2] for name, _, cells in racks[""] if name == "shared") == [
            900,
            1000,
            -1,
        ]

    def test_a_card_lists_every_pod_of_its_claim(self, busy, page):
        cluster, running = busy
        users = cluster.get("resourceclaims", "one")["status"]["reservedFor"]
        holders = rows(visit(page, running, "node/dra"), "#cards", "gpu-0").locator("a[href*=job]")
        expect(holders).to_have_text([f"default/user-{i}" for i in range(len(users))])
        assert len(users) == 3
        jobs = {re.sub(r"^(train.*)-\d$", r"\1", name) for name in cluster.bound()}
        expect(visit(page, running).locator("#totals > div", has_text="on GPUs")).to_have_text(
            f"{len(jobs)}jobs on GPUs"
        )

    def test_unusable_cards_are_marked_with_the_cause(self, busy, page):
        for name, card, cause in (
            ("shared", "sick", "unhealthy"),
            ("dra", "gpu-1", "example.com/hot"),
        ):
            shown = rows(visit(page, busy[1], f"node/{name}"), "#cards", card)
            expect(shown).to_contain_text(re.compile(f"unusable.*{cause}"))
        visit(page, busy[1], "node/tainted")
        says(page, "#node", re.compile("has the taint repair:NoSchedule.*0free8unusable"))
        says(
            visit(page, busy[1]),
            "#totals",
            f"{8 * (300 - 12):,}whole GPUs free10idle GPUs unusable",
        )

    @pytest.mark.parametrize(
        ("text", "found"),
        [
            pytest.param("train-2", "#/job/default/train", id="a pod"),
            pytest.param("GPU-slots", "#/node/shared", id="a card"),
            pytest.param("org", "#/queue/org", id="a parent queue"),
            pytest.param("second", "#/job/default/second", id="a card's second holder"),
            pytest.param("sweep-5", "#/job/default/sweep-5", id="a job far back in line"),
            pytest.param("n287", "#/node/n287", id="a node"),
        ],
    )
    def test_a_search_is_in_view_on_a_phone_and_outlasts_a_reload(self, busy, page, text, found):
        page.set_viewport_size(PHONE)
        visit(page, busy[1], "activity").fill("#filter", text)
        first = page.locator("section a").first
        expect(first).to_have_attribute("href", found)
        page.reload()
        expect(page.locator("#filter")).to_have_value(text)
        expect(first).to_have_attribute("href", found)
        expect(first).to_be_in_viewport(ratio=1)

    def test_a_job_has_its_nodes_and_racks(self, busy, page):
        cluster, running = busy
        visit(page, running, "search?q=train")
        own = [cluster.bound()[f"train-{i}"] for i in range(3)]
        expect(rows(page, "#jobs", "").first).to_contain_text(f"{', '.join(own)} in r0, r1")
        page.click("#jobs a")
        page.reload()
        expect(page.locator("#placement .chips a")).to_have_text(own)
        expect(page.locator("#placement b")).to_have_text(["r0", "r1"])

    def test_a_waiting_job_says_what_would_make_it_run(self, busy, page):
        cluster, running = busy
        visit(page, running).click("#waiting a[href$=next]")
        [said] = cluster.wait_until(
            lambda: cluster.get("Pod", "next-0")["status"].get("conditions")
        )
        says(page, "#why", said["message"].partition(": ")[2])
        says(page, "#remedies ol", re.compile("research"))
        says(page, "#timeline .waiting", said["reason"])

    def test_queues_have_one_bar_on_one_scale_and_their_own_colours(self, busy, page):
        cluster, running = busy
        expect(rows(visit(page, running), "#queues", "idle")).to_contain_text("0 GPUsquota 608")

        def box(name, part):
            return rows(page, "#queues", re.compile(f"^{name}")).locator(part).bounding_box()

        whole, gpus = box("root", ".bar"), 8 * (len(cluster.list("nodes")) - 2) + 3 + 2
        per_gpu = whole["width"] / gpus
        assert box("research", ".solid")["width"] == pytest.approx(24 * per_gpu, abs=0.1)
        assert box("q11", ".solid")["width"] == pytest.approx(8 * per_gpu, abs=0.1)
        assert box("idle", ".quota")["x"] - whole["x"] == pytest.approx(608 * per_gpu, abs=2.5)
        expect(page.locator("#queues .bar")).to_have_count(rows(page, "#queues", "").count())
        expect(rows(page, "#queues", "claims")).to_have_text("claims1 GPU")
        colours = page.locator("#queues .swatch").evaluate_all(
            "e => e.map(i => i.style.background)"
        )
        assert len(set(colours)) == len(colours) > 15

    def test_a_queue_shows_its_use_and_waiting_over_time(self, busy, page):
        chart = visit(page, busy[1], "queue/org?hours=1").locator("figure", has_text="H100")
        for plot in ("used", "waiting"):
            last = chart.locator(f".{plot} .step title").last
            expect(last).to_have_text(re.compile(r": (?!0$)[\d.]+$"))
        expect(page.locator("figure")).to_have_count(1)
        expect(visit(page, busy[1]).locator("figcaption")).to_contain_text(["All", "A100", "H100"])

    def test_the_keyboard_reaches_everything(self, busy, page):
        def tab_to(selector):
            expect(page.locator(selector).first).to_be_visible()
            for _ in range(300):
                if page.evaluate("s => document.activeElement.matches(s)", selector):
                    return
                page.keyboard.press("Tab")
            pytest.fail(f"Tab does not reach {selector}")

        def open_link(href):
            tab_to(f"a[href='{href}']")
            page.keyboard.press("Enter")
            expect(page).to_have_url(re.compile(f"{re.escape(href)}$"))

        visit(page, busy[1])
        tab_to("#map")
        for key in ("End", "ArrowLeft"):
            page.keyboard.press(key)
        says(page, "#tip", "h2default/train")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text("h2")
        for href in (
            "job/default/train",
            "nodes?rack=r0",
            "node/h1",
            "queue/research",
            "queue/org",
        ):
            open_link(f"#/{href}")
        page.keyboard.press("/")
        page.keyboard.type("tainted")
        open_link("#/node/tainted")
        page.keyboard.press("/")
        for view in ("activity", "nodes", "queues", "jobs"):
            page.keyboard.press("Shift+Tab")
            expect(page.locator(":focus")).to_have_attribute("href", f"#/{view}")

    def test_a_phone_shows_every_view_whole_and_text_stays_text(self, busy, page):
        page.set_viewport_size(PHONE)
        says(visit(page, busy[1]), "#waiting", "and 3 more like it")
        cut = """[...document.querySelectorAll("main *")].filter((e) => !e.closest("svg, .bar")
            && e.getBoundingClientRect().right > 375).map((e) => e.outerHTML.slice(0, 80))"""
        assert page.evaluate(cut) == []
        page.locator("#waiting b a", has_text=MARKUP).click()
        says(page, "h1", f"default/{MARKUP}")
        says(page, "#why", "GroupMissing")
        views = {"jobs": MARKUP, "queues": MARKUP, "nodes": "r1", "node/shared": MARKUP}
        for view, text in (
            views | {"queue/org": "default/next", "job/default/train": "h2"}
        ).items():
            says(visit(page, busy[1], view), "main", text)
            assert page.evaluate(cut) == []
            expect(page.locator("blink, main img")).to_have_count(0)
        visit(page, busy[1]).tap("#map", position={"x": 3, "y": 20})
        expect(page.locator("#node h1")).to_be_in_viewport(ratio=1)


def test_the_simulation_report_covers_the_whole_run(page, tmp_path):
    jobs, file = Path(__file__).parents[2] / "examples" / "jobs.csv", tmp_path / "report.html"
    command = [*GANGLINE, "simulate", jobs, "--nodes", "4", "--html", file, "-o", "json"]
    report = json.loads(subprocess.check_output(command, env=environment()))
    page.goto(file.as_uri())
    assert report["wholeRunSeconds"] > 2 * report["lastSubmitSeconds"]
    says(page, "h1 + p", re.compile(f"{report['jobs']} jobs.*jobs.csv"))
    for result in report["results"]:
        ends = (
            f"{result['policy']}: the last job ends after {result['makespanSeconds'] / 3600:.1f} h"
        )
        chart = page.locator("figure", has_text=ends)
        expect(chart.locator("text").last).to_have_text(f"{report['wholeRunSeconds'] / 3600:.1f} h")
        says(page, "body", re.compile(result["about"], re.IGNORECASE))
    for title in ("Longest wait", "Jobs finished", "Mean wait, priority", "Best at"):
        says(page, "body", title)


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
    for path in ("series?hours=nan", "search?q=%00", f"job?name={'x' * 600}"):
        assert running.dashboard.send(api.get(f"/api/{path}")).status == 400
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
