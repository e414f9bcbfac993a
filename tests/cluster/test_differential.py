"""`plan` and the real kube-scheduler agree on whether a pod may go to a node.

DIFFERENTIAL_VERDICTS sets how many verdicts are compared, DIFFERENTIAL_SEED the first case, and
DIFFERENTIAL_FEATURE one feature that every case has. A case's name holds its seed.
"""

import os
from collections import Counter

import pytest

from tests.cluster.differential import verdicts
from tests.cluster.differential.case import NODES, PROBES, key_of, name_of
from tests.cluster.differential.features import generate

VERDICTS = int(os.environ.get("DIFFERENTIAL_VERDICTS", "480"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))
FEATURE = os.environ.get("DIFFERENTIAL_FEATURE", "")


@pytest.mark.timeout(180 + VERDICTS // 4)
def test_plan_and_kube_scheduler_give_the_same_verdicts(cluster):
    cases = [generate(SEED + i, FEATURE) for i in range(-(-VERDICTS // (NODES * PROBES)))]
    stored = verdicts.store(cluster, cases)
    answers = verdicts.ask_kube_scheduler(cluster, cases)
    given, disagreements = Counter(), []
    for case in cases:
        for probe in case.probes:
            passed, theirs = answers[key_of(probe)]
            for node in case.nodes:
                fits, ours = verdicts.ask_plan(case, stored, probe, node)
                given["yes" if fits else "no"] += 1
                if fits != (name_of(node) in passed):
                    refusal = f"kube-scheduler: {theirs}" if fits else f"plan: {ours}"
                    disagreements.append(
                        f"{key_of(probe)} on {name_of(node)} {case.features}: only {refusal}"
                    )
    print(f"{given.total()} verdicts: {given['yes']} yes, {given['no']} no")
    assert not disagreements, "\n".join(disagreements)
    assert min(given["yes"], given["no"]) >= given.total() // 10
