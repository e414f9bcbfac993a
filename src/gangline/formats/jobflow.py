"""Volcano's JobFlow and JobTemplate (flow.volcano.sh/v1alpha1): their fields and rules."""

from graphlib import CycleError, TopologicalSorter
from typing import Literal

from msgspec import Struct

from gangline.formats.templates import convert, require
from gangline.formats.wire import Meta, Object, Wire
from gangline.model.api import Json
from gangline.model.errors import InvalidError

# Labels and annotations on the Jobs. Their values are namespace.name.
BY_FLOW, BY_TEMPLATE = "volcano.sh/createdByJobFlow", "volcano.sh/createdByJobTemplate"
MAX_STEPS = 1000  # the status takes about half a KiB for each


class _DependsOn(Wire):
    targets: tuple[str, ...] = ()
    probe: Json = {}


class _Step(Wire):
    name: str
    depends_on: _DependsOn = _DependsOn()
    patch: Json = {}


class _Spec(Wire):
    flows: tuple[_Step, ...] = ()
    job_retain_policy: Literal["retain", "delete"] = "retain"


class FlowObject(Object):
    """A JobFlow or a JobTemplate."""

    spec: Json = {}
    status: Json = {}


class Flow(Struct, frozen=True):
    meta: Meta
    steps: dict[str, tuple[str, ...]]  # each JobTemplate's name, and the steps that it waits for
    deletes_jobs: bool
    warnings: list[str]

    def job_name(self, step: str) -> str:
        return f"{self.meta.name}-{step}"


def read(source: FlowObject) -> Flow:
    """A name that is listed twice is one step. Raises InvalidError."""
    spec = convert(source.spec, _Spec, "spec")
    require(len(spec.flows) <= MAX_STEPS, "spec.flows", f"has more than {MAX_STEPS} entries")
    steps: dict[str, tuple[str, ...]] = {step.name: () for step in spec.flows}
    warnings = []
    for i, step in enumerate(spec.flows):
        field = f"spec.flows[{i}]"
        require(step.name, f"{field}.name", "is required")
        for target in step.depends_on.targets:
            require(target in steps, f"{field}.dependsOn.targets", f"no flow is {target[:80]!r}")
        steps[step.name] += step.depends_on.targets
        unused = {"patch": step.patch, "dependsOn.probe": step.depends_on.probe}
        warnings += [
            f"{field}.{n} is ignored, as by Volcano" for n, given in unused.items() if given
        ]
    try:
        TopologicalSorter(steps).prepare()
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InvalidError("spec.flows", f"dependsOn forms a cycle: {cycle}") from None
    return Flow(source.metadata, steps, spec.job_retain_policy == "delete", warnings)
