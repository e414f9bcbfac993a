"""What the readers of all kinds of workload share."""

from collections.abc import Callable, Container
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gangline.formats import wire
from gangline.formats.pod_wire import PodObject, PodSpec
from gangline.formats.wire import Condition, Meta, Wire
from gangline.formats.workloads import wishes
from gangline.model.api import Kind
from gangline.model.errors import InvalidError
from gangline.model.groups import Subject
from gangline.model.pods import Shape
from gangline.model.workloads import Role, Workload

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Path = tuple[str | int, ...]

DEFAULT_SCHEDULER = "default-scheduler"
# These make one object that makes the pods. Their users know the job by the outer name.
_FRONTS = ("TrainJob", "RayJob", "RayService")
_ENDS = ("Complete", "Completed", "Succeeded", "Failed", "FailureTarget", "SuccessCriteriaMet")


class _Scheduler(Wire):
    scheduler_name: str = ""


class BriefTemplate(Wire):
    """A pod template whose pods are all created at once, so that they speak for themselves."""

    metadata: Meta = Meta()
    spec: _Scheduler = _Scheduler()


class Template(Wire):
    metadata: Meta = Meta()
    spec: PodSpec = PodSpec()


class Status(Wire):
    conditions: tuple[Condition, ...] | None = None

    @property
    def ended(self) -> bool:
        return any(each.type in _ENDS and each.status == "True" for each in self.conditions or ())


def key_suffix(api_version: str, kind: str) -> str:
    return f"/{kind}.{api_version.rpartition('/')[0]}"


def field_name(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


class Reading(Struct, frozen=True):
    """A reader uses this to turn an object of one kind into a Workload."""

    kind: Kind
    scheduler_names: Container[str]
    shape_of: Callable[[PodObject], Shape]

    def workload(self, meta: Meta, roles: tuple[Role, ...] = (), **fields: Any) -> Workload:
        owner, subject = meta.controller, Subject(self.kind, meta.key, meta.uid)
        parent = ""
        if owner:
            key = f"{meta.namespace}/{owner.name}"
            parent = key + key_suffix(owner.api_version, owner.kind)
            if owner.kind in _FRONTS:
                subject = Subject(Kind(owner.kind, owner.api_version, ""), key, owner.uid)
        return Workload(
            key=meta.key + key_suffix(self.kind.api_version, self.kind.name),
            uid=meta.uid,
            created=wire.seconds(meta.creation_timestamp),
            subject=subject if roles or fields.get("problem") else None,
            parent=parent,
            roles=roles,
            wishes=fields.pop("wishes", None) or wishes.read(meta),
            idle=fields.pop("idle", False) or meta.deletion_timestamp is not None,
            **fields,
        )

    def role(
        self, name: str, pods: int, template: Template | BriefTemplate, path: Path, **fields: Any
    ) -> Role:
        scheduler = template.spec.scheduler_name or DEFAULT_SCHEDULER
        stated = wishes.read(template.metadata, field_name((*path, "metadata")))
        return Role(
            name=name,
            pods=pods,
            scheduler=scheduler,
            ours=scheduler in self.scheduler_names,
            template=path,
            minimum=pods,
            wishes=stated,
            has_claims=isinstance(template, Template) and bool(template.spec.resource_claims),
            **fields,
        )

    def shape(self, owner: Meta, template: Template, path: Path) -> Shape:
        """This is what a pod made from the template will ask for. Raises InvalidError."""
        spec = template.spec
        spec = replace(
            spec,
            containers=tuple(map(_with_requests, spec.containers)),
            init_containers=tuple(map(_with_requests, spec.init_containers)),
        )
        meta = replace(template.metadata, namespace=owner.namespace)
        try:
            return self.shape_of(PodObject(meta, spec))
        except InvalidError as error:
            raise InvalidError(field_name((*path, error.field)), error.problem) from None


def _with_requests(container: Any) -> Any:
    """The API server gives a pod its limits as requests, but leaves a template as it is."""
    stated = container.resources
    return replace(container, resources=replace(stated, requests=stated.limits | stated.requests))
