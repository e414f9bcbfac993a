"""`explain`, from the running scheduler's own ledger, verdicts and configuration."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Engine, LedgerView
from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.formats.versions import upgraded
from gangline.model.affinity import Namespace
from gangline.model.api import Json, Kind
from gangline.model.holds import Hold
from gangline.model.pods import Pod
from gangline.model.privacy import hidden, named_for
from gangline.offline.explain import answer
from gangline.offline.explain.cluster import Cluster
from gangline.offline.explain.explanation import Explanation
from gangline.offline.explain.names import jobs_for
from gangline.offline.explain.whatif import WhatIf
from gangline.server.questions.asked import Asked

_PAGE, _MOST_PAGES = 500, 40
_FORESIGHT_SECONDS = 15  # are left for the trial under way, and for the expected start
_UNFINISHED = "the scheduler ran out of time, so there may be more vetoes and suggestions"


class Arguments(Struct):
    name: str
    namespace: str = ""


def explain(asked: Asked) -> Explanation:
    core, now, arguments = asked.core, asked.now, asked.read(Arguments)
    sources = [cache.source for cache in core.store.caches.values()]
    live = Cluster(core.engine, sources, core.store.resolver, _OnServer(asked))
    notes = list[str]()
    job = answer.next_of(live, jobs_for(live, arguments.name, arguments.namespace), notes)
    result = answer.describe(live, job, now, notes)
    if job.pods and not any(info.pod.ours for info in job.pods.values()):
        result.notes.append("its pods name another scheduler, so Gangline does not place them")
    if result.reason is None:
        if result.waiting:
            result.notes.append("it is in line, and has yet to have its turn")
        return _for_asker(asked, result)

    def offer() -> None:
        asked.offer(_for_asker(asked, replace(result, notes=[*result.notes, _UNFINISHED])))

    offer()
    answer.add_obstacles(live, job, now, result)
    offer()
    trials = live._replace(engine=_undecided(core.ledger))
    core.store.resolver.answer_for(trials.engine)
    what_if = WhatIf(trials, now, late=lambda: asked.seconds_left() < _FORESIGHT_SECONDS)
    what_if.trial()
    promised = result.expected_start
    if twin := what_if.ledger.jobs.get(job.key):
        # A verdict stands until a change could help, so it may predate a hold on the job's nodes.
        if (fresh := trials.engine.refusal(twin)) and fresh.reason is result.reason:
            result.message += "".join(f"; {n}" for n in fresh.notes if n not in result.message)
        answer.add_suggestions(what_if, twin, result, answer.goal(what_if.ledger, job))
    result.expected_start = promised or result.expected_start
    return _for_asker(asked, result)


def _undecided(ledger: LedgerView) -> Engine:
    """This is the engine that a new leader would build, once the writes under way have landed."""
    engine = Engine(ledger.policy)
    for kind, key in ledger.keys():  # noqa: SIM118
        if kind is not Hold:  # it comes back from its RoomHold
            engine.put(ledger.all(kind)[key], key)
    for info in ledger.pods.values():
        pod = replace(info.pod, terminating=True) if info.evicted else info.pod
        if info.booking and not (info.nominated or pod.node):
            pod = replace(pod, node=ledger.node_of(info), grants=info.booking.grants)
            pod = replace(pod, started=info.since)
        if not pod.placeholder:
            engine.put_pod(pod)
    return engine


def _for_asker(asked: Asked, result: Explanation) -> Explanation:
    """To a tenant, other namespaces' jobs are only queues, priorities and sizes."""
    if not (tenant := asked.tenant):
        return result
    ledger = asked.core.ledger
    others = {*ledger.all(Namespace), *(job.namespace for job in ledger.jobs.values())} - {tenant}

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(hide, value))
        return hidden(value, others.__contains__) if isinstance(value, str) else value

    if way := result.in_the_way:
        pods = [replace(each, pod=named_for(tenant, each.pod, "pod")) for each in way.pods]
        result = replace(result, in_the_way=replace(way, pods=pods))
    ahead = [replace(each, job=named_for(tenant, each.job)) for each in result.ahead]
    return msgspec.convert(hide(msgspec.to_builtins(replace(result, ahead=ahead))), Explanation)


class _OnServer:
    """It only lists, as the scheduler's role may not get most kinds."""

    def __init__(self, asked: Asked) -> None:
        self._asked = asked

    def named(self, kind: Kind, key: str) -> list[Document]:
        namespace, _, name = key.rpartition("/")
        return self._list(kind, namespace, f"metadata.name={name}")

    def on_node(self, kind: Kind, node: str) -> list[Document]:
        return self._list(kind, "", f"spec.nodeName={node}")

    def of_waiting(self, pods: Collection[Pod]) -> dict[str, Document]:
        found = [each for pod in list(pods)[:1] for each in self.named(kinds.POD, pod.key)]
        if found and len(pods) > 1:
            meta = found[0].body["metadata"]
            labels = meta.get("labels", {}).items()
            shared = (f"{k}={v}" for k, v in labels if all(p.labels.get(k) == v for p in pods))
            found = self._list(kinds.POD, meta["namespace"], "spec.nodeName=", ",".join(shared))
        by_uid = {each.body["metadata"]["uid"]: each for each in found}
        return {pod.uid: by_uid[pod.uid] for pod in pods if pod.uid in by_uid}

    def gone_by(self, pod: Pod) -> float:
        return self._asked.now + pod.grace_seconds

    def _list(self, kind: Kind, namespace: str, fields: str, labels: str = "") -> list[Document]:
        served, items = self._asked.core.store.served(kind), list[Json]()
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": _PAGE, "continue": ""}
        for _ in range(_MOST_PAGES):
            reply = self._asked.get(f"{served.path(namespace)}?{urlencode(query)}")
            page = msgspec.json.decode(reply.body) if reply.ok else {"metadata": {}}
            items += page.get("items") or ()
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        bodies = (upgraded(kind, served.api_version, item) | kind.typed() for item in items)
        return [Document("the cluster", "", body, stored=True) for body in bodies]
