"""FIFO, greedy and EASY backfill on nodes of 8 GPUs. They share no code with the engine.

A job of up to 8 GPUs sits on the fullest node that fits it, and a larger one takes whole nodes.
"""

import heapq
import math

NODE_GPUS = 8


class Cluster:
    def __init__(self, nodes):
        self.free = [NODE_GPUS] * nodes
        self.running = {}  # by job: when it started, and its nodes
        self.started = {}
        self.ends = []

    def start(self, job, nodes, now):
        for node in nodes:
            self.free[node] -= per_node(job)
        self.running[job], self.started[job] = (now, nodes), now
        heapq.heappush(self.ends, (now + job.run_time, len(self.started), job))

    def end_until(self, now):
        while self.ends and self.ends[0][0] <= now:
            job = heapq.heappop(self.ends)[2]
            for node in self.running.pop(job)[1]:
                self.free[node] += per_node(job)


def per_node(job):
    return min(job.gpus, NODE_GPUS)


def fit(job, free):
    """This returns the job's nodes, or None."""
    gpus, wanted = per_node(job), math.ceil(job.gpus / NODE_GPUS)
    fitting = sorted((left, node) for node, left in enumerate(free) if left >= gpus)
    return [node for _, node in fitting[:wanted]] if len(fitting) >= wanted else None


def fifo(cluster, waiting, now):
    """Nobody passes the oldest job."""
    while waiting and (nodes := fit(waiting[0], cluster.free)):
        cluster.start(waiting.pop(0), nodes, now)


def greedy(cluster, waiting, now):
    """Whatever fits goes, oldest first."""
    _pass(cluster, waiting, now, lambda job: cluster.free)


def easy(cluster, waiting, now):
    """The oldest job reserves, and others pass if their stated times say that it loses nothing."""
    fifo(cluster, waiting, now)
    if len(waiting) < 2 or not any(cluster.free):
        return
    head, then = waiting[0], cluster.free[:]
    for job, (began, nodes) in sorted(
        cluster.running.items(), key=lambda item: item[1][0] + item[0].stated_time
    ):
        for node in nodes:
            then[node] += per_node(job)
        if reserved := fit(head, then):
            shadow = began + job.stated_time
            break
    spare = {node: then[node] - per_node(head) for node in reserved}

    def room(job):
        if now + job.stated_time <= shadow:
            return cluster.free
        return [min(left, spare.get(node, left)) for node, left in enumerate(cluster.free)]

    def started(job, nodes):
        for node in spare.keys() & nodes if now + job.stated_time > shadow else ():
            spare[node] -= per_node(job)

    _pass(cluster, waiting, now, room, started)


def _pass(cluster, waiting, now, room, started=lambda job, nodes: None):
    most = max(cluster.free)
    for job in waiting[:] if most else ():
        if per_node(job) <= most and (nodes := fit(job, room(job))):
            waiting.remove(job)
            cluster.start(job, nodes, now)
            started(job, nodes)
            most = max(cluster.free)


def waits(policy, jobs, nodes):
    """This returns each job's wait in seconds. Every job must fit the empty cluster."""
    cluster, waiting = Cluster(nodes), []
    arrivals = sorted(jobs, key=lambda job: job.submit)[::-1]
    while arrivals or waiting:
        now = min(
            arrivals[-1].submit if arrivals else math.inf,
            cluster.ends[0][0] if cluster.ends else math.inf,
        )
        cluster.end_until(now)
        while arrivals and arrivals[-1].submit <= now:
            waiting.append(arrivals.pop())
        policy(cluster, waiting, now)
    return [cluster.started[job] - job.submit for job in jobs]
