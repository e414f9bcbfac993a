"""The `badNodes` settings, NodeExclusion objects, and whose fault a pod's failure may be."""

from typing import Annotated

from msgspec import Meta

from gangline.formats import wire
from gangline.formats.documents import printable
from gangline.formats.pod_wire import PodObject
from gangline.formats.windows import moment
from gangline.formats.wire import Object, Wire
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.maintenance import BadNodes, FailureRule, NodeExclusion

_DEFAULT, _RULE = BadNodes(), FailureRule()
_LONGEST_MESSAGE = 500
# Any other reason tells of an eviction, a deadline, a shutdown or a lack of room.
_NODES_REASONS = ("", "UnexpectedAdmissionError")
_BAD_COMMAND = (126, 127)  # a shell's exit codes

_Condition = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][-\w./]*(=(True|False|Unknown))?$")]


class _Failures(Wire, forbid_unknown_fields=True):
    jobs: Annotated[int, Meta(ge=2)] = _RULE.jobs
    namespaces: Annotated[int, Meta(ge=1)] = _RULE.namespaces
    within: str = f"{_RULE.within_seconds:g}s"

    def read(self) -> FailureRule:
        within = _span(self.within, "badNodes.failures.within")
        return FailureRule(jobs=self.jobs, namespaces=self.namespaces, within_seconds=within)


class Section(Wire, forbid_unknown_fields=True):
    conditions: Annotated[tuple[_Condition, ...], Meta(max_length=100)] = ()
    failures: _Failures | None = None
    exclude_for: str = f"{_DEFAULT.exclude_seconds:g}s"
    max_percent: Annotated[int, Meta(ge=1, le=100)] = _DEFAULT.max_percent

    def read(self) -> BadNodes:
        """Raises InvalidError."""
        conditions = tuple(each if "=" in each else f"{each}=True" for each in self.conditions)
        if "Ready=True" in conditions:
            raise InvalidError("badNodes.conditions", "every healthy node has Ready=True")
        if not (conditions or self.failures):
            raise InvalidError("badNodes", "needs conditions or failures")
        return BadNodes(
            conditions=conditions,
            failures=self.failures.read() if self.failures else None,
            exclude_seconds=_span(self.exclude_for, "badNodes.excludeFor"),
            max_percent=self.max_percent,
        )


def _span(text: str, field: str) -> float:
    if (seconds := wire.run_time(text, field)) < 1:
        raise InvalidError(field, "must be at least 1s")
    return seconds


class _Spec(Wire):
    until: str
    since: str = ""
    condition: str = ""
    message: str = ""


class ExclusionObject(Object):
    spec: _Spec


def read_exclusion(source: ExclusionObject) -> NodeExclusion:
    """Raises InvalidError."""
    spec, created = source.spec, wire.seconds(source.metadata.creation_timestamp)
    return NodeExclusion(
        key=source.metadata.name,
        since=moment(spec.since, "spec.since") if spec.since else created,
        until=moment(spec.until, "spec.until"),
        condition=spec.condition,
        message=printable(spec.message[:_LONGEST_MESSAGE]),
    )


def spec_of(exclusion: NodeExclusion) -> Json:
    return {
        "since": wire.timestamp(exclusion.since),
        "until": wire.timestamp(exclusion.until),
        "condition": exclusion.condition,
        "message": exclusion.message,
    }


def observed(source: ExclusionObject) -> Json:
    return spec_of(read_exclusion(source))


def failed_for(source: PodObject) -> str:
    """This names the owner of a failed pod, unless its status clears the node of blame."""
    meta, status = source.metadata, source.status
    disrupted = status.condition("DisruptionTarget")
    statuses = *status.init_container_statuses, *status.container_statuses
    ends = filter(None, (each.state.terminated for each in statuses))
    if (
        meta.deletion_timestamp
        or (disrupted and disrupted.status == "True")
        or status.reason not in _NODES_REASONS
        or any(end.reason == "OOMKilled" or end.exit_code in _BAD_COMMAND for end in ends)
    ):
        return ""
    return (meta.controller or meta).uid
