"""The scenarios of the live benchmark, one row each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import jobs, preemption, restart, shares, steady
from benchmarks.harness.burst import CPU, DRAINED_RATE, END, MEMORY, RATE, START, burst
from benchmarks.harness.claims import claim_burst
from benchmarks.harness.contenders import (
    BIND_ONLY,
    CLAIMS_ONLY,
    SCHEDULER_NAME,
    Contender,
    gangline,
    released,
)
from benchmarks.harness.latency import P50, P99, latency
from benchmarks.harness.peers import HAMI, KUBE, volcano, volcano_conf
from benchmarks.harness.report import Target
from benchmarks.harness.stage import Stage
from gangline.formats.kinds import JOBSET
from gangline.model.api import Json
from gangline.sandbox.cluster import dra_nodes, node
from gangline.sandbox.devices import DRIVER
from tests.support import build, dra, interpod, workloads


@dataclass(frozen=True)
class Scenario:
    about: str
    # What is loaded before any contender starts, at a given scale.
    manifests: Callable[[float], list[Json]]
    targets: tuple[Target, ...]
    contenders: tuple[Contender, ...] = (gangline(), KUBE, BIND_ONLY)
    # It also gets the seconds after which a slow peer with an even pace is stopped.
    measure: Callable[[Stage, Contender, float | None], dict[str, float]] = burst
    # A contender does this once, and each of its runs starts from what that leaves.
    warm_up: Callable[[Stage, Contender], None] | None = None
    resets: bool = True  # between runs


NO_HISTORY = gangline("--history=off", name="no-history")
WORKER = {"gpus": 1, "cpu": 4, "memory": "32Gi", "schedulerName": SCHEDULER_NAME}


def scaled(count, scale):
    return max(round(count * scale), 1)


def nodes(scale):
    return [node(i) for i in range(scaled(5000, scale))]


def gangs(scale, **options):
    each = (build.gang(f"job-{i}", 100, **WORKER | options) for i in range(scaled(100, scale)))
    return [build.queue("default"), *(manifest for gang in each for manifest in gang)]


def jobsets(scale):
    """The pods of `gangs`, with the Jobs and labels that JobSet's controller would give them."""
    made_from = workloads.template(scheduler=SCHEDULER_NAME, restartPolicy="Never")
    made_from["spec"]["containers"] = build.pod("", **WORKER)["spec"]["containers"]
    workers = workloads.replicated("workers", 100, made_from=made_from)
    manifests = [workloads.definition(JOBSET)]
    for i in range(scaled(100, scale)):
        owner = workloads.jobset(f"job-{i}", workers)
        manifests += [owner, workloads.jobset_job(owner, "workers")]
        manifests += workloads.jobset_pods(owner, "workers", **WORKER)
    return manifests


def gangs_with(terms, scale):
    """`terms` makes a job's terms about its own pods, each of which has an index label too."""
    manifests = []
    for name in (f"job-{i}" for i in range(scaled(100, scale))):
        group, *pods = build.gang(name, 100, **WORKER, **terms(name))
        for index, pod in enumerate(pods):
            pod["metadata"]["labels"] = {"app": name, "index": str(index)}
        manifests += [group, *pods]
    return manifests


def one_per_host(name):
    return interpod.apart(interpod.term(name, interpod.HOST))


IN_ONE_ZONE = {"networkTopology": {"mode": "hard", "highestTierAllowed": 2}}


def tree(scale):
    """HyperNodes in three tiers: 4 nodes to a rack, 4 racks to a zone, 16 zones to a hall."""
    names, hypernodes = [f"node-{i}" for i in range(scaled(5000, scale))], []
    for tier, (kind, size) in enumerate((("rack", 4), ("zone", 4), ("hall", 16)), 1):
        parts = [names[i : i + size] for i in range(0, len(names), size)]
        names = [f"{kind}-{i}" for i in range(len(parts))]
        members = "nodes" if tier == 1 else "children"
        hypernodes += (
            build.hypernode(n, tier, **{members: part})
            for n, part in zip(names, parts, strict=True)
        )
    return hypernodes


def singles(scale):
    return [build.pod(f"pod-{i}", **WORKER) for i in range(scaled(10_000, scale))]


def claimants(scale):
    count = scaled(500, scale)
    names = [f"pod-{i}" for i in range(8 * count)]
    pods = [build.pod(name, **WORKER | {"gpus": 0}, **dra.using(name)) for name in names]
    return [*dra_nodes(count), *(dra.claim(name, dra.ask(of=DRIVER)) for name in names), *pods]


def evicting(about, action):
    """Either both of the first two targets, or the third, is to be met."""
    return Scenario(
        f"500 full nodes, and 1,500 one-pod groups that {about}.",
        lambda scale: preemption.full_cluster(scaled(500, scale), action),
        targets=(
            Target(END, "gangline", at_least=2.5, ours="volcano"),
            Target(END, "gangline", at_least=2, ours="released"),
            Target(END, "writes-only", at_most=1.3),
            Target(RATE, "writes-only"),
            Target(RATE, "kube-scheduler"),
        ),
        contenders=(gangline(), released(), volcano(volcano_conf(action)), preemption.WRITES_ONLY)
        + (KUBE,) * (action == "preempt"),
        measure=preemption.evicting_burst,
    )


def completing(count, gap):
    return Scenario(
        "1,250 full nodes of two GPU models, 100 queues and 5,000 distinct waiting jobs. From "
        f"each of {count} completions, {gap} s apart, to the next bind on its node.",
        lambda scale: steady.cluster(scaled(1250, scale), scaled(100, scale), scaled(5000, scale)),
        targets=(
            Target(P50, "volcano", at_most=0.2),
            Target(P99, "volcano", at_most=0.2),
            Target(steady.CPU_EACH, "released", at_most=0.05),
        ),
        contenders=(
            gangline(conf=steady.CONF),
            released(conf=steady.CONF),
            volcano(steady.CONF, "--schedule-period=100ms"),
        ),
        measure=partial(steady.completions, count=count, gap=gap),
        warm_up=steady.write_statuses,
    )


SCENARIOS = {
    "gangs": Scenario(
        "One-GPU pods in PodGroups of 100, which kube-scheduler treats as single pods.",
        lambda scale: nodes(scale) + gangs(scale),
        targets=(
            Target(RATE, "bind-only", at_least=0.9),
            Target(END, "gangline", at_least=5, ours="volcano"),
            Target(RATE, "kube-scheduler", at_least=4),
            Target(DRAINED_RATE, "kube-scheduler", at_least=3.5),
            Target(RATE, "released"),
            Target(MEMORY, "kube-scheduler", at_most=1),
        ),
        contenders=(gangline(), BIND_ONLY, KUBE, volcano(volcano_conf()), released()),
        measure=partial(burst, drain=True),
    ),
    "history": Scenario(
        "The same as gangs, with only the history on against off.",
        lambda scale: nodes(scale) + gangs(scale),
        targets=(Target(RATE, "no-history", at_least=0.95), Target(CPU, "no-history")),
        contenders=(gangline(), NO_HISTORY),
        measure=partial(burst, drain=True),
    ),
    "jobsets": Scenario(
        "One-GPU pods in JobSets of 100, against the same in PodGroups. Gangline binds both.",
        lambda scale: nodes(scale) + gangs(scale),
        targets=(
            Target(RATE, "podgroups", at_least=0.85, ours="jobsets"),
            Target(CPU, "podgroups", ours="jobsets"),
        ),
        contenders=(
            gangline(name="jobsets", manifests=lambda scale: nodes(scale) + jobsets(scale)),
            gangline(name="podgroups"),
        ),
    ),
    "singles": Scenario(
        "One-GPU pods with no group.",
        lambda scale: nodes(scale) + singles(scale),
        targets=(
            Target(RATE, "bind-only", at_least=0.9),
            Target(RATE, "kube-scheduler"),
            Target(RATE, "released"),
        ),
        contenders=(gangline(), BIND_ONLY, KUBE, released()),
    ),
    "preemption": evicting("preempt one pod each", "preempt"),
    "reclaim": evicting("reclaim one pod each from another queue", "reclaim"),
    "steady": completing(100, 0.4),
    "steady-slow": completing(25, 2),
    "shares": Scenario(
        "2,000 pods with a share of a card on 200 nodes, and a scripted device plugin. Meeting "
        "either target is enough.",
        lambda scale: shares.cluster(scaled(200, scale)),
        targets=(
            Target(RATE, "hami", at_least=5),
            Target(RATE, "writes-only", at_least=0.8),
            Target(RATE, "released"),
        ),
        contenders=(gangline(), shares.WRITES_ONLY, HAMI, released()),
        measure=shares.share_burst,
    ),
    "largest": Scenario(
        "5,000 nodes and 140,000 running pods, from a scheduler's start to its first bind.",
        lambda scale: restart.largest_cluster(scaled(5000, scale)),
        targets=(
            Target(START, "kube-scheduler", at_most=1),
            Target(MEMORY, "kube-scheduler", at_most=1 / 3),
            Target(START, "released"),
        ),
        contenders=(gangline(), KUBE, released()),
        measure=restart.first_bind,
        resets=False,
    ),
    "topology": Scenario(
        "The gangs, each held to one zone of 16 nodes. kube-scheduler sees plain pods.",
        lambda scale: nodes(scale) + tree(scale) + gangs(scale, spec=IN_ONE_ZONE),
        targets=(Target(RATE, "kube-scheduler", at_least=4),),
        contenders=(gangline(), KUBE),
    ),
    "jobs": Scenario(
        "Volcano Jobs of 50 one-GPU pods, from submitting the first to binding the last pod.",
        lambda scale: [node(i) for i in range(10 * scaled(100, scale))] + jobs.RIGHTS,
        targets=(Target(jobs.SECONDS, jobs.BARE.name, at_most=1.5),),
        contenders=(gangline("--controllers", "job"), jobs.BARE),
        measure=jobs.submission,
    ),
    "dra": Scenario(
        "Pods with a claim each for one of a node's 8 devices, timed from the first claim written. "
        "Meeting either target is enough.",
        claimants,
        targets=(
            Target(RATE, "kube-scheduler", at_least=3),
            Target(RATE, "writes-only", at_least=0.75),
        ),
        contenders=(gangline(), KUBE, CLAIMS_ONLY),
        measure=claim_burst,
    ),
    "anti-affinity": Scenario(
        "Jobs of 100 one-GPU pods, no two of a job on one host.",
        lambda scale: nodes(max(scale, 0.025)) + gangs_with(one_per_host, scale),
        targets=(Target(RATE, "kube-scheduler", at_least=10), Target(RATE, "bind-only")),
    ),
    "spread": Scenario(
        "Jobs of 100 one-GPU pods, each spread over zones of 16 nodes with maxSkew 1.",
        lambda scale: nodes(scale) + gangs_with(interpod.spread, scale),
        targets=(Target(RATE, "kube-scheduler", at_least=4), Target(RATE, "bind-only")),
    ),
    "latency": Scenario(
        "From submit to bind, for 500 pods sent one at a time to a quiet cluster.",
        lambda scale: nodes(max(scale, 0.01)),
        targets=(Target(P50, "kube-scheduler"), Target(P99, "kube-scheduler", at_most=1)),
        contenders=(gangline(), KUBE),
        measure=latency(singles(0.05)),
    ),
}
