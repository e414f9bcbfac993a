import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from gangline.formats import kinds
from gangline.kube import watch
from gangline.kube.watch import Reflector
from gangline.model.api import Change, Kind
from gangline.sandbox.control_plane import API_SERVER
from tests.cluster.network import asynchronous, connect, relayed, running, until
from tests.support.build import node, nodes, pod

WIDGET = Kind("Widget", "example.com/v1", "widgets", optional=True)
WIDGETS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": str(WIDGET)},
    "spec": {
        "group": WIDGET.group,
        "scope": "Namespaced",
        "names": {"kind": WIDGET.name, "plural": WIDGET.plural},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object"}},
            }
        ],
    },
}


class View:
    """A sink that keeps the objects, and the order in which it heard of them."""

    def __init__(self):
        self.objects = {}
        self.heard = []
        self.before_put = lambda name: None
        self._listed = set()

    @property
    def lists(self):
        return self.heard.count(Change.LIST_FINISHED)

    def __call__(self, kind, change, body):
        if change is Change.LIST_STARTED:
            self._listed = set()
        elif change is Change.LIST_FINISHED:
            self.objects = {name: self.objects[name] for name in self._listed}
        else:
            item = json.loads(bytes(body))
            name = item["metadata"]["name"]
            if change is Change.DELETED:
                del self.objects[name]
            else:
                self.before_put(name)
                self.objects[name] = item
                self._listed.add(name)
        self.heard.append(change)

    async def holds(self, *names):
        await until(lambda: self.lists and self.objects.keys() == set(names))


@asynccontextmanager
async def reflecting(client, kind, view=None, **options):
    view = view or View()
    view.reflector = Reflector(client, kind, view, **options)
    async with running(view.reflector.run()):
        yield view


@asynchronous
async def test_a_list_from_the_cache_misses_nothing(cluster, monkeypatch):
    for name, value in (("FIRST_PAGE", 1), ("LARGEST_PAGE", 2), ("LONG_LIST", 2)):
        monkeypatch.setattr(watch, name, value)
    cluster.create(nodes(5), pod("later"))
    async with connect(cluster.kubeconfig) as client, reflecting(client, kinds.NODE) as view:
        await view.reflector.catch_up()
        assert (len(view.objects), view.lists) == (5, 1)


@asynchronous
async def test_a_paged_list_is_followed_by_each_change(cluster, monkeypatch):
    monkeypatch.setattr(watch, "FIRST_PAGE", 1)
    monkeypatch.setattr(watch, "LARGEST_PAGE", 3)
    cluster.create(nodes(5))
    async with connect(cluster.kubeconfig) as client, reflecting(client, kinds.NODE) as view:
        await view.holds("n0", "n1", "n2", "n3", "n4")
        cluster.delete("nodes", "n0")
        # Larger than any one read from the socket.
        cluster.create(node("big", annotations={"a": "x" * 200_000}))
        await view.holds("n1", "n2", "n3", "n4", "big")
    listed = [Change.LIST_STARTED, *[Change.PUT] * 5, Change.LIST_FINISHED]
    assert view.heard == [*listed, Change.DELETED, Change.PUT]


@asynchronous
async def test_a_field_selector_applies_to_list_and_watch(cluster):
    cluster.create(pod("on0", on="n"), pod("in0"))
    async with (
        connect(cluster.kubeconfig) as client,
        reflecting(client, kinds.POD, field_selector="spec.nodeName=") as view,
    ):
        await view.holds("in0")
        cluster.create(pod("on1", on="n"), pod("in1"))
        await view.holds("in0", "in1")


@pytest.mark.parametrize("fault", ["cut", "silence"])
@asynchronous
async def test_a_broken_stream_resumes_without_a_list_or_a_repeat(cluster, monkeypatch, fault):
    monkeypatch.setattr(watch, "WATCH_SECONDS", (1, 1))
    monkeypatch.setattr(watch, "WATCH_GRACE", 0.5)
    async with relayed(cluster) as (client, relay), reflecting(client, kinds.NODE) as view:
        await view.holds()
        cluster.create(node("before"))
        await view.holds("before")
        getattr(relay, fault)()
        cluster.create(node("after"))
        await view.holds("before", "after")
    assert view.heard == [Change.LIST_STARTED, Change.LIST_FINISHED, Change.PUT, Change.PUT]


@asynchronous
async def test_a_restart_expires_history_and_a_new_list_finds_what_was_missed(cluster):
    cluster.create(nodes(2))
    async with relayed(cluster) as (client, relay), reflecting(client, kinds.NODE) as view:
        await view.holds("n0", "n1")
        relay.down = True
        relay.cut()
        cluster.delete("nodes", "n0")
        cluster.plane.kill(API_SERVER)
        await until(lambda: view.reflector.trouble)
        await asyncio.to_thread(cluster.plane.start, API_SERVER)
        relay.down = False
        await view.holds("n1")
        cluster.create(node("later"))
        await view.holds("n1", "later")
    assert view.lists == 2
    assert Change.DELETED not in view.heard


@pytest.mark.parametrize("fault", ["sink", "network"])
@asynchronous
async def test_a_list_that_fails_midway_starts_again(cluster, monkeypatch, fault):
    monkeypatch.setattr(watch, "FIRST_PAGE", 1)
    monkeypatch.setattr(watch, "LARGEST_PAGE", 1)
    cluster.create(nodes(4))
    async with relayed(cluster) as (client, relay):
        view = View()

        def fail_once(name):
            if view.heard.count(Change.LIST_STARTED) > 1:
                relay.down = False
            elif fault == "sink":
                raise OSError("not the network's fault")
            else:
                relay.down = True
                relay.cut()

        view.before_put = fail_once
        async with reflecting(client, kinds.NODE, view):
            await until(lambda: view.reflector.trouble)
            relay.down = False
            await view.holds("n0", "n1", "n2", "n3")
    assert (view.heard.count(Change.LIST_STARTED), view.lists) == (2, 1)


@asynchronous
async def test_an_optional_kind_is_empty_until_installed_and_once_removed(cluster, monkeypatch):
    monkeypatch.setattr(watch, "ABSENT_POLL", 0.1)
    async with connect(cluster.kubeconfig) as client, reflecting(client, WIDGET) as view:
        await view.reflector.catch_up()
        await view.reflector.catch_up()
        assert view.heard == [Change.LIST_STARTED, Change.LIST_FINISHED]
        widget = {"apiVersion": WIDGET.api_version, "kind": WIDGET.name, "metadata": {"name": "w"}}
        cluster.create(WIDGETS, widget)
        await view.holds("w")
        cluster.delete("customresourcedefinitions", str(WIDGET))
        await until(lambda: view.lists == 3)
        assert not view.objects


@asynchronous
async def test_a_forbidden_kind_is_not_taken_as_empty(cluster):
    kubeconfig = cluster.plane.service_account_kubeconfig("default", "nobody")
    async with connect(kubeconfig) as client, reflecting(client, kinds.QUEUE) as view:
        await until(lambda: "forbidden" in view.reflector.trouble)
        assert not view.heard
        grant = ("--clusterrole=gangline", "--serviceaccount=default:nobody")
        cluster.kubectl("create", "clusterrolebinding", "late", *grant)
        await view.holds()
        # Not at once: the first watch of a custom kind may get a 429 while its cache starts.
        await until(lambda: not view.reflector.trouble)


@pytest.mark.parametrize("last_write", [node("last"), pod("last")], ids=["busy", "quiet"])
@asynchronous
async def test_catching_up_delivers_what_a_stalled_watch_has_not(cluster, last_write):
    async with relayed(cluster) as (client, relay), reflecting(client, kinds.NODE) as view:
        await view.holds()
        cluster.create(node("seen"))
        await view.holds("seen")
        relay.silence()
        cluster.create(nodes(20), last_write)
        await asyncio.wait_for(view.reflector.catch_up(), 25)
        assert len(view.objects) == len(cluster.list("nodes"))
    assert view.lists == 1
