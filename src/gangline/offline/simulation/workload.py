"""Timed jobs, and a synthetic workload of them."""

import math
import random
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gangline.model.api import Json
from gangline.model.nodes import Topology
from gangline.model.policy import DEFAULT_QUEUE, Policy
from gangline.model.runs import NO_OPTIONS, RunOptions
from gangline.model.selectors import Labels
from gangline.offline.simulation.site import Site

MOST_JOBS = 200_000
SOFT = Topology(hard=False)

# Most jobs are small and most GPU time goes to the large ones, as in published cluster traces.
_PERCENT_BY_GPUS = {1: 40, 2: 12, 4: 12, 8: 16, 16: 7, 32: 5, 64: 4, 128: 2.5, 256: 1.5}
_PERCENT_BY_QUEUE = {"research": 50, "product": 30, "platform": 20}
_SHORTEST = 60
_STATED = 0.9  # of the jobs state a run time
_MOST_OVERSTATED = 3.0
_STATED_STEP = 900
_URGENT = 0.05  # of the jobs that fit on one node


class Mix(Struct, frozen=True, kw_only=True):
    """The sizes of synthetic jobs, and their log-normal run times."""

    percent_by_gpus: Mapping[int, float]
    median_seconds: float = 1800  # for one GPU; it grows with the fourth root of the size
    sigma: float = 1.2
    longest_seconds: float = 24 * 3600


USUAL = Mix(percent_by_gpus=_PERCENT_BY_GPUS)


class Restart(StrEnum):
    """What a job's operator makes again when one of its pods is lost."""

    WHOLE = "whole"
    MEMBER = "member"  # the others keep their nodes, and do no work until the gang is whole


class TimedJob(Struct, frozen=True, kw_only=True, eq=False):
    """A gang of alike pods. Times are in seconds."""

    name: str
    submit: float
    run_time: float
    stated_time: float = 0.0  # what the scheduler is told; 0 for nothing
    gpus: float  # in all
    pods: int
    pod: Json  # the manifest of each
    queue: str = DEFAULT_QUEUE
    namespace: str = "default"
    priority: int = 0
    topology: Topology | None = SOFT
    options: RunOptions = NO_OPTIONS
    restart: Restart | None = None

    @property
    def metadata(self) -> tuple[Labels, Labels]:
        """Its pods and its group have these labels and annotations."""
        meta = self.pod["metadata"]
        return meta.get("labels", {}), meta.get("annotations", {})

    @property
    def restarts_whole(self) -> bool:
        return self.restart is not Restart.MEMBER


def unmarked(jobs: list[TimedJob], policy: Policy) -> list[str]:
    """This gives a note if the policies in Python can see nothing of what they read on jobs."""
    keys = policy.keys_read
    if not keys or any(keys.pick(*job.metadata) for job in jobs):
        return []
    return ["no job has a label or an annotation that its policies read"]


def pod_asking(requests: dict[str, str], selector: dict[str, str] | None = None) -> Json:
    container = {"name": "main", "resources": {"requests": requests, "limits": requests}}
    spec = {"containers": [container], "nodeSelector": selector or {}}
    return {"metadata": {"namespace": "default"}, "spec": spec}


def fewest_pods(gpus: int, site: Site) -> int:
    """Into which a job divides evenly, with each fitting on a node."""
    sizes = range(min(gpus, site.node_gpus), 0, -1)
    return next((gpus // size for size in sizes if gpus % size == 0), 1)


def synthetic(site: Site, jobs: int, load: float, seed: int, mix: Mix = USUAL) -> list[TimedJob]:
    """Jobs that arrive at random, and ask for `load` of the GPU time while they do."""
    rng = random.Random(seed)
    sizes = {gpus: n for gpus, n in mix.percent_by_gpus.items() if gpus <= max(site.gpus / 2, 1)}
    drawn = [
        _draw(rng, f"job-{i}", gpus, site, mix)
        for i, gpus in enumerate(rng.choices(list(sizes), list(sizes.values()), k=jobs))
    ]
    span = sum(job.gpus * job.run_time for job in drawn) / (site.gpus * load)
    submits = sorted([0.0, span, *(rng.uniform(0, span) for _ in range(jobs - 2))])
    return [replace(job, submit=round(at)) for job, at in zip(drawn, submits, strict=False)]


def with_stated_times(jobs: list[TimedJob], seed: int) -> list[TimedJob]:
    """Gives each job that states no run time one that a user might have stated."""
    rng = random.Random(seed)
    return [replace(j, stated_time=j.stated_time or _overstated(rng, j.run_time)) for j in jobs]


def with_defaults(
    jobs: list[TimedJob], options: RunOptions, restart: Restart | None
) -> list[TimedJob]:
    """A job takes from these whatever it does not state."""
    if options == NO_OPTIONS:
        options = NO_OPTIONS  # which the engine tells by identity
    return [replace(j, options=j.options.over(options), restart=j.restart or restart) for j in jobs]


def _overstated(rng: random.Random, seconds: float) -> float:
    steps = math.ceil(seconds * rng.uniform(1, _MOST_OVERSTATED) / _STATED_STEP)
    return max(steps, 1) * _STATED_STEP


def _draw(rng: random.Random, name: str, gpus: int, site: Site, mix: Mix) -> TimedJob:
    seconds = rng.lognormvariate(math.log(mix.median_seconds * gpus**0.25), mix.sigma)
    seconds = round(min(max(seconds, _SHORTEST), mix.longest_seconds))
    stated = _overstated(rng, seconds)
    pods = fewest_pods(gpus, site)
    return TimedJob(
        name=name,
        submit=0.0,
        run_time=seconds,
        stated_time=stated if rng.random() < _STATED else 0.0,
        gpus=gpus,
        pods=pods,
        pod=pod_asking({site.resource: str(gpus // pods)}),
        queue=rng.choices(list(_PERCENT_BY_QUEUE), list(_PERCENT_BY_QUEUE.values()))[0],
        priority=100 if rng.random() < _URGENT and pods == 1 else 0,
    )
