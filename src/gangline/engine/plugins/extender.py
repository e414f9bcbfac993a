"""Applies an extender's answers. They are objects in the ledger, so no decision waits for one."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import SCORE, Check, Checker, Deferrer, TimedPreFilter
from gangline.engine.plugins.verdicts import Verdicts
from gangline.engine.work import Cycle
from gangline.model.containers import Cache
from gangline.model.extender import Answers, Verdict
from gangline.model.reasons import Reason, Refusal

_UNANSWERED = Refusal(Reason.EXTENDER, "the extender has yet to answer", new_nodes_help=False)


class ExtenderPlugin(Deferrer, TimedPreFilter, Checker):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.unanswered: dict[str, None] = {}  # jobs' keys, for whoever asks to empty
        self._checks = Cache(64)

    def defer(self, job: Job) -> Refusal | None:
        if self.ledger.policy.extender is None:
            return None
        if all(self._said(info) is not _UNANSWERED for info in job.waiting() if not info.pod.gates):
            return None
        self.unanswered[job.key] = None
        return _UNANSWERED

    def prefilter_at(self, now: float) -> Callable[[PodInfo], Hashable] | None:
        return self._said if self.ledger.policy.extender else None

    def _said(self, info: PodInfo) -> Refusal | Verdict | None:
        extender, pod, job = self.ledger.policy.extender, info.pod, info.job
        assert extender
        answers = self.ledger.all(Answers).get(job.key)
        if extender.enqueueable and not (job.placed or pod.node):
            if answers is None:
                return _UNANSWERED
            if answers.refusal:
                return Refusal(Reason.POLICY, answers.refusal, new_nodes_help=False)
        if not extender.may_judge(pod):
            return None
        return answers.verdicts.get((pod.shape, pod.task), _UNANSWERED) if answers else _UNANSWERED

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        if self.ledger.policy.extender is None:
            return None
        if not isinstance(verdict := self._said(info), Verdict):
            return None
        key = verdict, self.ledger.nodes.layout
        return self._checks.fetch(key, lambda: self._check(verdict))

    def _check(self, verdict: Verdict) -> Verdicts:
        nodes = self.ledger.nodes
        self.ledger.meter.add(nodes.size // 2)

        def rows(names: Iterable[str]) -> list[int]:
            return [nodes.rows[name] for name in names if name in nodes.rows]

        texts = [verdict.others, *(text for text, _ in verdict.refused)]
        causes = np.full(nodes.size, int(bool(verdict.others)))
        causes[rows(verdict.passed)] = 0
        for number, (_, names) in enumerate(verdict.refused, 2):
            causes[rows(names)] = number
        check = Verdicts(nodes.size)
        check.close(causes, texts, "the extender")
        if verdict.scores:
            points = dict(verdict.scores)
            scores = np.array([points.get(name, 0.0) for name in nodes.names])
            check.add((scores * (SCORE / 100)).astype(np.int64))
        return check
