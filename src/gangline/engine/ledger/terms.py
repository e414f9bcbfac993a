"""Holds a bound pod to the terms that it was bound on, whatever its owner edits afterwards."""

from collections.abc import Iterable

from msgspec.structs import replace

from gangline.engine.ledger import homes
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Job, PodInfo
from gangline.model.groups import Group
from gangline.model.pods import Pod


def with_terms(ledger: Ledger, info: PodInfo | None, pod: Pod) -> Pod:
    """This returns a watched pod with the terms that we know, which prevail over its annotation."""
    if info is None:
        return _in_one_queue(ledger, pod)
    old = info.pod
    if not old.node:
        if old.terms and pod.terms is None and (pod.node or info.placed):
            return replace(pod, terms=old.terms)  # its Binding is on the way
        return _in_one_queue(ledger, pod)
    if old.terms is None and _claims(old) != _claims(pod):
        _assume(ledger, [info])
    terms = info.pod.terms
    return pod if pod.terms == terms or not pod.node else replace(pod, terms=terms)


def before_change(ledger: Ledger, old: object, new: object) -> list[PodInfo]:
    """This fixes the terms of pods that have no record, if an object's change would alter them.

    An object that is only now being listed changes nothing: the pods were read too early.
    """
    jobs: list[Job] = []
    if isinstance(old, Group):
        kept = old.uid, old.queue, old.evictable
        if not isinstance(new, Group) or (new.uid, new.queue, new.evictable) != kept:
            jobs = [ledger.jobs[old.key]]
    elif old is not None:
        jobs = homes.concerned(ledger, ledger.jobs.values(), old, new)
    return _assume(ledger, (info for job in jobs for info in job.pods.values()))


def _assume(ledger: Ledger, infos: Iterable[PodInfo]) -> list[PodInfo]:
    bare = [e for e in infos if e.pod.ours and e.pod.node and e.job.queue and not e.pod.terms]
    for info in bare:
        ledger.fix_terms(info, homes.terms_of(info, info.pod.backfilled_until, assumed=True))
    return bare


def _claims(pod: Pod) -> tuple[object, ...]:
    return (
        pod.queue,
        pod.group,
        pod.evictable,
        pod.cooldown_seconds,
        pod.backfilled_until,
        pod.terms,
    )


def _in_one_queue(ledger: Ledger, pod: Pod) -> Pod:
    """A job has one queue. A pod that was bound in another one becomes a job of its own."""
    terms = pod.terms
    job = ledger.jobs.get(terms.group) if terms and not pod.finished else None
    if terms and job and job.bound_in and terms.queue not in job.bound_in:
        return replace(pod, terms=replace(terms, group=""))
    return pod
