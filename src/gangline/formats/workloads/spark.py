"""SparkApplication. Its driver starts only if the first executors will fit too."""

import re

from msgspec.structs import replace

from gangline.formats.pod_wire import Affinity, Container
from gangline.formats.wire import Meta, Object, Requirements, Wire
from gangline.formats.workloads import wishes
from gangline.formats.workloads.reading import Count, Reading, Template
from gangline.model.errors import InvalidError
from gangline.model.quantity import CPU, MEMORY, Quantity
from gangline.model.selectors import Toleration
from gangline.model.workloads import Workload

_SIZE = re.compile(r"(\d{1,15})([kmgtp]?)(i?b?)", re.ASCII)
_FACTOR = re.compile(r"\d{0,3}\.?\d{1,9}", re.ASCII)
_LEAST_OVERHEAD_MIB = 384


class _Gpu(Wire):
    name: str = ""
    quantity: Count = 0


class _Pods(Wire):
    instances: Count | None = None
    cores: Count = 1
    core_request: str = ""
    memory: str = "1g"
    memory_overhead: str = ""
    gpu: _Gpu = _Gpu()
    labels: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    affinity: Affinity | None = None
    scheduler_name: str = ""
    priority_class_name: str = ""
    template: Template = Template()


class _Dynamic(Wire):
    enabled: bool = False
    initial_executors: Count = 0
    min_executors: Count = 0


class _Options(Wire):
    queue: str = ""
    priority_class_name: str = ""


class _Restart(Wire):
    type: str = ""
    on_failure_retries: int = 0


class _Spec(Wire):
    type: str = "Scala"
    restart_policy: _Restart = _Restart()
    driver: _Pods = _Pods()
    executor: _Pods = _Pods()
    node_selector: dict[str, str] = {}
    memory_overhead_factor: str = ""
    dynamic_allocation: _Dynamic = _Dynamic()
    batch_scheduler: str = ""
    batch_scheduler_options: _Options = _Options()
    suspend: bool = False


class _State(Wire):
    state: str = ""


class _Status(Wire):
    application_state: _State = _State()


class ApplicationObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read(source: ApplicationObject, reading: Reading) -> Workload:
    meta, spec, dynamic = source.metadata, source.spec, source.spec.dynamic_allocation
    count = 2 if spec.executor.instances is None else spec.executor.instances
    if dynamic.enabled:
        count = max(spec.executor.instances or 0, dynamic.initial_executors, dynamic.min_executors)
    driver = reading.role("driver", 1, template_of(source, "driver"), ("spec", "driver"))
    template, path = template_of(source, "executor"), ("spec", "executor")
    shape = reading.shape(meta, template, path)
    executors = reading.role("executor", count, template, path, shape=shape, dispensable=True)
    own, options = wishes.read(meta), spec.batch_scheduler_options
    own = replace(
        own,
        queue=options.queue or own.queue,
        priority_class=options.priority_class_name or own.priority_class,
    )
    ended = source.status.application_state.state in ("SUCCEEDING", "COMPLETED", "FAILED")
    return reading.workload(meta, (driver, executors), wishes=own, idle=spec.suspend or ended)


def eviction_remedy(source: ApplicationObject) -> str:
    policy = source.spec.restart_policy
    if policy.type == "Always" or (policy.type == "OnFailure" and policy.on_failure_retries):
        return ""
    return "set spec.restartPolicy: {type: OnFailure, onFailureRetries: 10}"


def template_of(source: ApplicationObject, role: str) -> Template:
    """This is the pod that Spark and the operator's webhook make between them."""
    spec, at = source.spec, f"spec.{role}"
    pods: _Pods = getattr(spec, role)
    base = pods.template.spec
    memory = _mebibytes(pods.memory, f"{at}.memory")
    overhead = max(int(memory * _overhead_factor(spec)), _LEAST_OVERHEAD_MIB)
    if pods.memory_overhead:
        overhead = _mebibytes(pods.memory_overhead, f"{at}.memoryOverhead")
    requests: dict[str, Quantity] = {
        CPU: pods.core_request or str(pods.cores),
        MEMORY: f"{memory + overhead}Mi",
    }
    limits: dict[str, Quantity] = {pods.gpu.name: str(pods.gpu.quantity)} if pods.gpu.name else {}
    if base.containers:
        limits = base.containers[0].resources.limits | limits
    return Template(
        Meta(labels=pods.template.metadata.labels | pods.labels),
        replace(
            base,
            containers=(Container(role, Requirements(requests, limits)), *base.containers[1:]),
            node_selector=base.node_selector | spec.node_selector | pods.node_selector,
            tolerations=(*base.tolerations, *pods.tolerations),
            affinity=pods.affinity or base.affinity,
            scheduler_name=spec.batch_scheduler or pods.scheduler_name or base.scheduler_name,
            priority_class_name=pods.priority_class_name or base.priority_class_name,
        ),
    )


def _overhead_factor(spec: _Spec) -> float:
    if not (text := spec.memory_overhead_factor):
        return 0.1 if spec.type in ("Java", "Scala") else 0.4
    if not _FACTOR.fullmatch(text):
        raise InvalidError("spec.memoryOverheadFactor", f"{text[:80]!r} is not a number")
    return float(text)


def _mebibytes(text: str, field: str) -> int:
    """Spark writes sizes as the JVM does, and takes a bare number for mebibytes."""
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise InvalidError(field, f"{text[:80]!r} is not a size such as 512m or 4g")
    number, unit, tail = found.groups()
    power = "bkmgtp".index(unit or ("b" if tail else "m"))
    return (int(number) << 10 * power) >> 20
