"""Fair share over a simulated month: `python -m benchmarks.fairness [SCENARIO...]`.

Queues with a standing backlog compete through the real engine, on four nodes of eight GPUs. Each
one's part of the GPU-hours, less those lost to evictions, is compared with its part of the weights.
"""

import argparse
import random
import time
from collections import Counter
from typing import NamedTuple

from gangline.formats.documents import Document
from gangline.model.policy import Policy
from gangline.offline.simulation.outcomes import History
from gangline.offline.simulation.replay import Replay
from gangline.offline.simulation.site import GPU, survey
from gangline.offline.simulation.workload import TimedJob, fewest_pods, pod_asking
from tests.support import build

HOUR, DAY = 3600.0, 86400.0
NODES, GPUS = 4, 32
MODEL = "nvidia.com/gpu.product"
HALF, MIXED = (GPUS // 2,), (1, 1, 1, 2, 2, 4, 4, 8, 16)


class Team(NamedTuple):
    """A team has a queue, or a namespace in the queue `default`."""

    name: str
    weight: int
    sizes: tuple[int, ...]
    hours: float  # the mean; each job runs for half to one and a half times that
    parent: str = ""
    model: str = ""


class Scenario(NamedTuple):
    teams: list[Team]
    parents: tuple[tuple[str, int], ...] = ()
    models: tuple[str, ...] = ()
    namespaces: bool = False


SCENARIOS = {
    "1:1": Scenario([Team("small", 1, (1,), 24), Team("half", 1, HALF, 24)]),
    "3:1": Scenario([Team("small", 3, (1,), 24), Team("half", 1, HALF, 12)]),
    "1:3": Scenario([Team("small", 1, (1,), 12), Team("half", 3, HALF, 12)]),
    "gangs": Scenario([Team("a", 1, HALF, 12), Team("b", 2, HALF, 4), Team("c", 3, HALF, 8)]),
    "mixed": Scenario(
        [Team("small", 1, (1,), 12), Team("mixed", 2, MIXED, 12), Team("half", 1, HALF, 8)]
    ),
    "models": Scenario(
        [
            Team("small", 1, (1,), 24),
            Team("h100", 1, HALF, 8, model="H100"),
            Team("any", 2, (4, 8, 16), 12),
        ],
        models=("H100", "A100"),
    ),
    "tree": Scenario(
        [
            Team("small", 1, (1,), 24, "research"),
            Team("half", 1, HALF, 8, "research"),
            Team("large", 1, HALF, 12, "product"),
        ],
        parents=(("research", 2), ("product", 1)),
    ),
    "mixed-tree": Scenario(
        [
            Team("small", 1, (1,), 24, "research"),
            Team("half", 2, HALF, 8, "research"),
            Team("mixed", 1, MIXED, 12, "product"),
            Team("large", 1, HALF, 6, "product"),
        ],
        parents=(("research", 3), ("product", 2)),
    ),
    "namespaces": Scenario(
        [Team("small", 1, (1,), 24), Team("half", 1, HALF, 12), Team("mixed", 1, MIXED, 12)],
        namespaces=True,
    ),
}


class Outcome(NamedTuple):
    errors: dict[str, float]  # by team: what it got over what its weight gives it, less 1
    busy: float
    lost: float  # to evictions


def due(scenario, team):
    parents = dict(scenario.parents)
    siblings = sum(each.weight for each in scenario.teams if each.parent == team.parent)
    above = parents[team.parent] / sum(parents.values()) if team.parent else 1
    return above * team.weight / siblings


def cluster(scenario):
    models = scenario.models
    objects = [
        build.node(f"n{i}", labels={MODEL: models[i % len(models)]} if models else None)
        for i in range(NODES)
    ]
    objects += [build.queue(name, weight=weight) for name, weight in scenario.parents]
    for team in () if scenario.namespaces else scenario.teams:
        objects.append(build.queue(team.name, weight=team.weight, parent=team.parent or "root"))
    return survey([Document("the benchmark", "", each) for each in objects])


class Backlogs(Replay):
    """Each team submits as its jobs start, so that a whole cluster's worth of them always waits."""

    def __init__(self, scenario, policy, stated, seed, end):
        super().__init__(cluster(scenario), policy, lambda _: None)
        self._scenario, self._stated, self._end = scenario, stated, end
        self._dice = random.Random(seed)

    def run_until_the_end(self):
        self.run([self._draw(team) for team in self._scenario.teams])

    def _step(self):
        changed, waiting = super()._step(), Counter()
        for live in self._operators.live.values():
            waiting[live.history.job.name] += 0 if live.run else live.history.job.gpus
        for team in self._scenario.teams:
            while waiting[team.name] < GPUS:
                job = self._draw(team)
                history = History(job, f"{job.namespace}/job-{len(self.histories):07}")
                self.histories[history.key] = history
                self._clock.jobs.at(job.submit, self._operators.submit, history, job.run_time)
                waiting[team.name] += job.gpus
        self._open = int(self._clock.now < self._end)
        return changed

    def _draw(self, team):
        gpus, dice = self._dice.choice(team.sizes), self._dice
        seconds = round(team.hours * HOUR * dice.uniform(0.5, 1.5))
        pods = fewest_pods(gpus, self._site)
        return TimedJob(
            name=team.name,
            submit=self._clock.now,
            run_time=seconds,
            stated_time=round(seconds * dice.uniform(1, 2)) if self._stated else 0,
            gpus=gpus,
            pods=pods,
            pod=pod_asking({GPU: str(gpus // pods)}, {MODEL: team.model} if team.model else None),
            queue="default" if self._scenario.namespaces else team.name,
            namespace=team.name,
        )


def measure(scenario, policy, stated, seed=0, days=30):
    end = days * DAY
    replay = Backlogs(scenario, policy, stated, seed, end)
    replay.run_until_the_end()
    had, lost = Counter(), 0.0
    for history in replay.histories.values():
        for run in history.runs:
            work = history.job.gpus * max(min(run.end, end) - run.start, 0)
            had[history.job.name] += 0 if run.evicted else work
            lost += work if run.evicted else 0
    errors = {t.name: had[t.name] / had.total() / due(scenario, t) - 1 for t in scenario.teams}
    return Outcome(errors, had.total() / (GPUS * end), lost / (GPUS * end))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--off", action="store_true", help="turn past use off")
    options = parser.parse_args()
    policy, worst = Policy(half_life_seconds=0) if options.off else Policy(), 0.0
    for name in options.scenarios or SCENARIOS:
        for stated in (True, False):
            began = time.process_time()
            errors, busy, lost = measure(SCENARIOS[name], policy, stated, options.seed)
            worst = max(worst, *map(abs, errors.values()))
            print(
                f"{name:11} {'stated' if stated else 'unstated':9} busy {busy:4.0%}"
                f"  lost {lost:5.1%}  {time.process_time() - began:4.1f} CPU s ",
                *(f" {team} {error:+.1%}" for team, error in errors.items()),
                flush=True,
            )
    print(f"The largest error is {worst:.1%} of a team's own share.")


if __name__ == "__main__":
    main()
