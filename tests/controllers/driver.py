"""Runs the controllers over objects in memory, on a fake clock, and kills them at any request.

It plays the rest of a cluster as far as a reconciler can tell. How the real API server takes the
same requests is tested in tests/cluster.
"""

import itertools
import json
from collections import Counter, deque
from types import SimpleNamespace

from msgspec import Raw

from gangline.controllers import catalog
from gangline.controllers.cache import KeyPair, Settings
from gangline.engine.engine import Engine
from gangline.formats import kinds
from gangline.formats.wire import timestamp
from gangline.model.api import Change, Kind, Lane, Reply
from gangline.model.policy import Policy
from gangline.scheduler.context import Context
from gangline.scheduler.reconcile.runner import Runner
from gangline.scheduler.tasks import Together
from tests.cluster.support import flatten

_KINDS = [k for k in vars(kinds).values() if isinstance(k, Kind) and k != kinds.NAMESPACE]


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


def kind_of(manifest):
    wanted = (manifest["apiVersion"], manifest["kind"])
    return next(
        kind for kind in (*_KINDS, kinds.NAMESPACE) if (kind.api_version, kind.name) == wanted
    )


class _Log:
    def warning(self, event, **fields):
        pass

    def error(self, event, exc_info):
        raise exc_info


class Driver:
    def __init__(self, *manifests, controllers="all", die_at=None, admit=True, **settings):
        """The controller dies once, just after its request number `die_at` has landed."""
        self.now = 1_800_000_000.0
        self.objects = {}
        self.requests = []
        self.events = []
        self.created = Counter()
        self.refuse = lambda request: None
        self.muted = set()
        self.lingering = set()
        self.die_at, self.admit = die_at, admit
        self._serial = itertools.count(1)
        self._controllers = catalog.named(controllers.split(","))
        self._settings = Settings(self._keys, **settings)
        self._changes = deque()
        for manifest in flatten(manifests):
            self._create(kind_of(manifest), manifest)
        self.restart()
        self.settle()

    def _keys(self, algorithm):
        serial = next(self._serial)
        return KeyPair(f"private {algorithm} {serial}", f"public {algorithm} {serial}")

    def restart(self):
        context = Context(Engine(Policy()), [], _Log())
        self.runner = Runner(context, self._controllers, self._settings)
        self._changes, self._context, self._tasks = deque(), context, context.tasks
        for kind in self.runner.kinds:
            self.runner.receive(kind, Change.LIST_STARTED, Raw())
            for body in self.all(kind).values():
                self.runner.receive(kind, Change.PUT, Raw(json.dumps(body)))
            self.runner.receive(kind, Change.LIST_FINISHED, Raw())

    # What a test does.

    def all(self, kind):
        return {name: body for (k, name), body in self.objects.items() if k == kind}

    def get(self, kind, name):
        return self.objects.get((kind, name))

    def pods(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.all(kinds.POD).items()}

    def add(self, *manifests):
        for manifest in flatten(manifests):
            self._create(kind_of(manifest), manifest)
        self.settle()

    def edit(self, kind, name, **patch):
        self._put(kind, merged(self.objects[kind, name], patch))
        self.settle()

    def remove(self, kind, name):
        self._remove(kind, name)
        self.settle()

    def run(self, *names):
        """Start these pods, or all that are pending."""
        pending = [n for n, p in self.all(kinds.POD).items() if p["status"]["phase"] == "Pending"]
        for name in names or pending:
            ready = [{"type": "Ready", "status": "True"}]
            self.edit(kinds.POD, name, status={"phase": "Running", "conditions": ready})

    def end(self, name, code=0, reason=None):
        exited = [{"state": {"terminated": {"exitCode": code}}}]
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": exited}
        self.edit(kinds.POD, name, status=status | {"reason": reason, "conditions": []})

    def announce(self, *names):
        """Do what the evictor does first. The returned list is filled once that is over."""

        def prepare():
            victims = [SimpleNamespace(pod=SimpleNamespace(key=f"default/{n}")) for n in names]
            yield Together([t for each in self._context.before_eviction for t in each(victims)])
            done.append(True)

        done = []
        self._tasks.start(prepare(), Lane.BIND)
        self.settle()
        return done

    def evict(self, *names):
        going = {"metadata": {"deletionTimestamp": timestamp(self.now)}}
        for name in names:
            self._put(kinds.POD, merged(self.objects[kinds.POD, name], going))
        self.settle()

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def settle(self):
        for _ in range(100_000):
            self._tasks.advance(self.now)
            self.runner.step(self.now)
            # Requests go before watch events, so that echoes come as late as they can.
            if call := self._tasks.take():
                self._run(call)
            elif self._deliver() or self.runner.next_alarm() <= self.now:
                continue
            elif not self._play_cluster():
                return
        raise AssertionError(f"never settles: {self.requests[-4:]}")

    def assert_settled(self):
        """Neither time nor a fresh controller causes any request."""
        self.die_at, before = None, len(self.requests)
        self.restart()
        self.wait(1)
        assert self.requests[before:] == []

    # The rest of the cluster.

    def _deliver(self):
        change = next((each for each in self._changes if each[0] not in self.muted), None)
        if change:
            self._changes.remove(change)
            self.runner.receive(*change)
        return change

    def _play_cluster(self):
        for (kind, name), body in self.objects.items():
            if kind == kinds.POD and "deletionTimestamp" in body["metadata"]:
                if name in self.lingering:
                    continue
                # A killed pod reads Failed for a moment before it goes.
                if body["status"]["phase"] == "Running":
                    return self._put(kind, merged(body, {"status": {"phase": "Failed"}}))
                return self._remove(kind, name)
            if kind == kinds.VOLCANO_GROUP and self.admit and "status" not in body:
                return self._put(kind, body | {"status": {"phase": "Inqueue"}})
            if kind == kinds.BATCH_JOB and (changed := self._play_batch_job(name, body)):
                return changed
        return None

    def _play_batch_job(self, name, job):
        pod = self.get(kinds.POD, name)
        if job["spec"].get("suspend"):
            return pod and self._remove(kinds.POD, name)
        if pod or job.get("status", {}).get("conditions") or "template" not in job["spec"]:
            return None
        self._put(kinds.BATCH_JOB, merged(job, {"status": {"startTime": timestamp(self.now)}}))
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "controller": True}
        meta = {"name": name, "ownerReferences": [owner | {"uid": job["metadata"]["uid"]}]}
        return self._create(kinds.POD, merged(job["spec"]["template"], {"metadata": meta}))

    def _run(self, call):
        request = call.request
        reply = self.refuse(request) or self._answer(request)
        self.requests.append((request.method, request.path))
        if len(self.requests) == self.die_at:
            self.restart()
        else:
            self._tasks.answer(call, reply)

    def _answer(self, request):
        body = json.loads(request.body or "{}")
        kind = next(k for k in _KINDS if f"{request.path}/".startswith(k.path("default") + "/"))
        name = request.path.removeprefix(kind.path("default")).strip("/").split("/")[0]
        if kind == kinds.EVENT:
            self.events.append((body["reason"], body["message"]))
            return Reply(201)
        stored = self.get(kind, name or body["metadata"]["name"])
        if request.method == "POST":
            return Reply(409) if stored else Reply(201, self._create(kind, body))
        if not stored:
            return Reply(404)
        expected = body.get("preconditions") or body.get("metadata", {})
        actual = stored["metadata"]
        if any(expected.get(key, actual[key]) != actual[key] for key in ("uid", "resourceVersion")):
            return Reply(409)
        if request.method == "PATCH":
            return Reply(200, self._put(kind, merged(stored, body)))
        if request.method == "GET":
            return Reply(200, json.dumps(stored).encode())
        if kind == kinds.POD:
            going = {"metadata": {"deletionTimestamp": timestamp(self.now)}}
            return Reply(200, self._put(kind, merged(stored, going)))
        self._remove(kind, name)
        return Reply(200, b'{"kind": "Status", "metadata": {}}')

    def _create(self, kind, body):
        meta = {"uid": f"uid{next(self._serial)}", "creationTimestamp": timestamp(self.now)}
        defaults = {"metadata": meta | ({"namespace": "default"} if kind.namespaced else {})}
        if kind == kinds.POD:
            defaults["status"] = {"phase": "Pending"}
        self.created[kind.name, body["metadata"]["name"]] += 1
        return self._put(kind, merged(defaults, body))

    def _put(self, kind, body, change=Change.PUT):
        body = merged(body, {"metadata": {"resourceVersion": str(next(self._serial))}})
        encoded = json.dumps(body).encode()
        self.objects[kind, body["metadata"]["name"]] = body
        self._changes.append((kind, change, Raw(encoded)))
        return encoded

    def _remove(self, kind, name):
        self._put(kind, self.objects[kind, name], Change.DELETED)
        return self.objects.pop((kind, name))


def killed_at_every_step(story):
    """Yields the driver that `story(die_at)` returns, undisturbed and then for each request."""
    whole = story(None)
    yield whole
    for step in range(1, len(whole.requests) + 1):
        yield story(step)
