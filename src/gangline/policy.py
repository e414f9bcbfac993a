"""What a policy in Python is given. This module is public; docs/policies.md describes it.

A policy is a class with any of the methods of `Filter`, `Score` and `Order`. It need not inherit
from them. Its attributes `labels` and `annotations` list the keys that it reads.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

__all__ = ["Filter", "Group", "Job", "Node", "Order", "Pod", "Score"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """A pod's PodGroup, or else the workload whose gang it is in. It is empty for a lone pod."""

    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    """A waiting pod. It has no name, as one answer serves all the pods that look like it."""

    namespace: str = "default"
    queue: str = "default"
    priority: int = 0  # of its job
    task: str = ""  # its role in the job, such as "worker"
    requests: Mapping[str, float] = field(default_factory=dict)  # in CPUs, bytes and devices
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    group: Group = Group()


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A policy that needs a node's name reads the label kubernetes.io/hostname."""

    allocatable: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A gang, or a pod with no group."""

    name: str = ""
    created: float = 0.0  # in seconds; only differences mean something
    minimum: int = 1  # how many pods must start together
    run_seconds: float | None = None  # as stated for `pod`
    pod: Pod = Pod()  # its first waiting pod, by rank


class Filter(Protocol):
    def filter(self, pod: Pod, node: Node) -> bool | str:
        """True lets the pod use the node. False, or the reason in words, keeps it off."""


class Score(Protocol):
    def score(self, pod: Pod, node: Node) -> float:
        """From 0 to 100. Higher is better."""


class Order(Protocol):
    def order(self, job: Job) -> float:
        """Among the jobs of one queue and priority, the lowest number goes first."""
