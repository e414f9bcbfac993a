"""Creates and deletes ProvisioningRequests, and marks the pods that wait for them."""

import math

import msgspec

from gangline.engine import Ask, Job, PodInfo, request_key
from gangline.formats import keys, kinds, provisioning
from gangline.formats.group_apis import subject_of
from gangline.model import api
from gangline.model.api import Json, Kind, Lane, Reply, Request
from gangline.model.groups import Subject
from gangline.model.pods import Pod
from gangline.model.provisioning import PREFIX, Provisioning, ProvisioningRequest
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Together, Wait

_KIND = kinds.PROVISIONING_REQUEST
_GAP_SECONDS, _GAP_SECONDS_EACH = 1.0, 0.0005  # between two passes over the waiting jobs
# The pause before a gang's next request doubles with each that it has made.
_FIRST_PAUSE, _PAUSE_AFTER_END, _LONGEST_PAUSE = 5.0, 60.0, 1800.0
_RETRY_SECONDS = 15.0  # after a write that failed


def _pause(first: float, attempt: int) -> float:
    return min(first * 2.0 ** min(attempt, 16), _LONGEST_PAUSE)


class Provisioner:
    """Each pass compares the requests with the engine's asks, and takes one step for each gang."""

    def __init__(self, context: Context) -> None:
        self._context, self._engine, self._tasks = context, context.engine, context.tasks
        self._ledger, self._store = context.ledger, context.store
        self._running = self._again = False
        self._due = math.inf
        self._unavailable = ""
        self._marked: set[str] = set()  # the keys of jobs whose waiting pods may name a request
        # By the request's key.
        self._busy: set[str] = set()
        self._attempts: dict[str, tuple[str, int, float]] = {}  # job, count, and when the next may
        self._refused: dict[str, str] = {}

    def lead(self) -> None:
        for info in self._ledger.pods.values():
            self._note_pod(info)
        self._context.watchers.append(self._object_changed)
        self.kick()

    def _object_changed(self, kind: Kind, key: str) -> None:
        if kind is kinds.POD and (info := self._context.pod(key)):
            self._note_pod(info)
        self.kick()

    def _note_pod(self, info: PodInfo) -> None:
        if info.pod.consumes.startswith(PREFIX) and info.waiting:
            self._marked.add(info.job.key)

    def kick(self) -> None:
        """With the setting off, it still clears away what is left from when it was on."""
        if self._again:
            return
        ledger = self._ledger
        if self._running:
            self._again = True
            self._tasks.signal(self)
        elif ledger.policy.provisioning or self._marked or ledger.all(ProvisioningRequest):
            self._running = self._again = True
            self._tasks.start(self._run(), Lane.OBJECT)

    def _run(self) -> Task[None]:
        try:
            while self._again or self._due < math.inf:
                if not self._again:
                    yield Wait(self._due, (self,))
                self._again, self._due = False, math.inf
                looked_at = self._pass()
                yield self._tasks.sleep(_GAP_SECONDS + _GAP_SECONDS_EACH * looked_at)
        finally:
            self._running = self._again = False

    def _pass(self) -> int:
        """This returns how many jobs and pods it has looked at."""
        ledger, requests = self._ledger, self._ledger.all(ProvisioningRequest)
        if self._store.resolver.unsettled:  # some gangs are not known yet
            self._again = True
            return 0
        asks = self._engine.ask_for_nodes(self._tasks.now, self._check_access(), self._refused)
        self._attempts = {
            key: each
            for key, each in self._attempts.items()
            if (job := ledger.jobs.get(each[0])) and job.placed < job.minimum
        }
        self._refused = {key: text for key, text in self._refused.items() if key in asks}
        for key, request in requests.items():
            # A group whose pods are another scheduler's may have a request from another Gangline.
            job = ledger.jobs.get(request.job)
            theirs = request.job in ledger.foreign and not (job and job.pods)
            if key not in asks and request.job and f"/{PREFIX}" in key and not theirs:
                self._start(key, self._delete(request))
        for key, ask in asks.items():
            self._reconcile(key, ask, requests.get(key))
        for name in sorted(self._marked):
            job = ledger.jobs.get(name)
            if job is None or not (marked := _waiting(job, marked=True)):
                self._marked.discard(name)
            elif (key := request_key(job)) not in asks or key in self._refused:
                self._start(key, self._mark(marked, None))
        return len(self._engine.places) + sum(len(ask.job.pods) for ask in asks.values())

    def _check_access(self) -> str:
        cache, problem = self._store.caches[_KIND], ""
        if self._ledger.policy.provisioning is None:
            return ""
        if cache.forbidden:
            problem = f"the scheduler's role does not allow {_KIND}"
        elif not (cache.listed_at or cache.cached):
            problem = f"{_KIND} is not installed"
        if problem:  # an empty list, once the kind is there, changes no object
            self._due = self._tasks.now + _RETRY_SECONDS
            if problem != self._unavailable:
                self._context.log.warning("gangs cannot ask for nodes", because=problem)
        self._unavailable = problem
        return problem

    def _reconcile(self, key: str, ask: Ask, request: ProvisioningRequest | None) -> None:
        settings, now, job = self._ledger.policy.provisioning, self._tasks.now, ask.job
        assert settings
        _, attempts, not_before = self._attempts.get(key, ("", 0, 0.0))
        if request is None:
            if self._is_time(not_before):
                self._start(key, self._create(key, ask, settings, attempts))
            return
        self._attempts[key] = job.key, max(attempts, request.attempt + 1), not_before
        self._refused.pop(key, None)
        # One that has ended stays through the pause, which tells a new leader how long that is.
        end = request.end(settings)
        again = end + _pause(_PAUSE_AFTER_END, request.attempt) if end <= now else end
        if request.digest != ask.digest or request.job != job.key or self._is_time(again):
            self._start(key, self._delete(request))
        elif unmarked := [e for e in _waiting(job) if e.pod.consumes != key.partition("/")[2]]:
            self._start(key, self._mark(unmarked, key.partition("/")[2], settings.class_name))

    def _is_time(self, when: float) -> bool:
        if when > self._tasks.now:
            self._due = min(self._due, when)
        return when <= self._tasks.now

    def _start(self, key: str, step: Task[bool]) -> None:
        def run() -> Task[None]:
            try:
                if not (yield from step):
                    yield self._tasks.sleep(_RETRY_SECONDS)
            finally:
                self._busy.discard(key)
            self.kick()

        if key not in self._busy:
            self._busy.add(key)
            self._tasks.start(run(), Lane.OBJECT)

    def _create(self, key: str, ask: Ask, settings: Provisioning, attempt: int) -> Task[bool]:
        job, group = ask.job, ask.job.group
        if group is None or request_key(job) != key:
            return True
        self._attempts[key] = job.key, attempt + 1, self._tasks.now + _pause(_FIRST_PAUSE, attempt)
        namespace, _, name = key.partition("/")
        # A gang that only its pods' labels define has no other owner than they.
        pods_own = (Subject(kinds.POD, info.pod.key, info.pod.uid) for info in _waiting(job))
        owner = subject_of(group) or next(pods_own, None)
        if owner is None:
            return True
        kind = self._store.served(owner.kind) if owner.kind in self._store.caches else owner.kind
        owners = {"ownerReferences": [kind.typed(name=owner.key.partition("/")[2], uid=owner.uid)]}
        counts: dict[str, int] = {}
        for index, (sample, pods) in enumerate(ask.pod_sets):
            meta: Json = {"name": f"{name}-{ask.digest}-{index}", **owners}
            reply = yield from self._create_template(meta, sample.pod)
            if not (reply.ok or reply.status == 409):
                break
            counts[meta["name"]] = pods
        else:
            notes = {keys.REQUESTED_FOR: job.key, keys.REQUEST_DIGEST: ask.digest}
            meta = {"name": name, "annotations": notes | {keys.ATTEMPT: str(attempt)}, **owners}
            body = provisioning.request(meta, settings, counts)
            reply = yield api.post(_KIND.path(namespace), body)
        if reply.ok:
            self._store.observe(_KIND, reply.body)
            text = f"Asked for nodes for {sum(counts.values())} pods by ProvisioningRequest {name}"
            self._context.event(kind, owner.key, owner.uid, "NodesRequested", text)
            return (yield from self._mark(_waiting(job), name, settings.class_name))
        if not (reply.transient or reply.status == 409):
            self._refused[key] = reply.message
            self._context.log.warning("cannot ask for nodes", group=job.name, error=reply.message)
            self._context.event(
                kind, owner.key, owner.uid, "NodesNotRequested", reply.message, True
            )
            yield from self._delete_templates(namespace, list(counts))
        return True

    def _create_template(self, metadata: Json, pod: Pod) -> Task[Reply]:
        if pod.placeholder:
            source = provisioning.pod_to_come(pod)
        else:
            reply: Reply = yield api.get(kinds.POD.path_of(pod.key))
            if not reply.ok:
                return reply
            source = msgspec.json.decode(reply.body)
        body = provisioning.template(metadata, source)
        created: Reply = yield api.post(kinds.POD_TEMPLATE.path(pod.namespace), body)
        return created

    def _delete(self, request: ProvisioningRequest) -> Task[bool]:
        """The templates go first, as only the request records their names."""
        if request.terminating:
            return False
        namespace, _, name = request.key.partition("/")
        # A forged request must not make us delete somebody's template, or name another path.
        ours = [f"{name}-{request.digest}-{index}" for index in range(len(request.templates))]
        plain = request.digest.isascii() and request.digest.isalnum()
        if plain and not (yield from self._delete_templates(namespace, ours)):
            return False
        reply: Reply = yield api.delete(_KIND.path_of(request.key), request.uid)
        if reply.ok or reply.status == 404 or reply.uid_mismatch:
            self._store.forget(_KIND, request.key, request.uid)
            return True
        return self._failed("cannot delete a ProvisioningRequest", request.key, reply)

    def _delete_templates(self, namespace: str, names: list[str]) -> Task[bool]:
        for name in names:
            reply: Reply = yield Request("DELETE", kinds.POD_TEMPLATE.path(namespace, name))
            if reply.transient:
                return False
        return True

    def _mark(self, infos: list[PodInfo], name: str | None, class_name: str = "") -> Task[bool]:
        def patch(info: PodInfo) -> Task[bool]:
            if not info.waiting:
                return True
            body = provisioning.consuming(info.pod.uid, name, class_name or None)
            reply: Reply = yield api.patch(kinds.POD.path_of(info.pod.key), body)
            if reply.ok:
                self._store.observe(kinds.POD, reply.body)
            return reply.ok or self._failed("cannot annotate a pod", info.pod.key, reply)

        results = yield Together([patch(info) for info in infos])
        return all(result is True for result in results)

    def _failed(self, event: str, key: str, reply: Reply) -> bool:
        if not (reply.transient or reply.status == 404):
            self._context.log.warning(event, name=key, error=reply.message)
        return False


def _waiting(job: Job, marked: bool = False) -> list[PodInfo]:
    real = (info for info in job.waiting() if not info.pod.placeholder)
    return [info for info in real if not marked or info.pod.consumes.startswith(PREFIX)]
