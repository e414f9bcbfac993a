"""The table of PodGroup APIs: how a pod names its group, how to read it, how to report on it."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from gangline.formats import coscheduling, keys, kinds, native_group, volcano
from gangline.formats.pod_wire import PodObject
from gangline.model.api import MERGE_PATCH, STRATEGIC_PATCH, Json, Kind
from gangline.model.errors import InvalidError
from gangline.model.groups import Group, GroupStatus, Subject


class GroupApi(Struct, frozen=True, kw_only=True):
    kind: Kind
    suffix: str  # follows namespace/name in a group's key, so that two APIs can share a name
    group_name: Callable[[PodObject], str | None]
    wire: type
    read: Callable[[Any], Group]
    salvage: Callable[[Raw | bytes, InvalidError], Group]
    observed: Callable[[Any], GroupStatus]
    # Puts our status in this API's terms, given the observed one, the pod count and the minimum.
    report: Callable[[GroupStatus, GroupStatus | None, int, int], GroupStatus]
    # Builds the `status` of a merge patch from a report, the observed status, an ID and the time.
    status_patch: Callable[[GroupStatus, GroupStatus | None, str, float], Json]
    # Builds the `status` that marks a group as preempted, from a message and the time.
    preempted_patch: Callable[[str, float], Json] | None = None
    patch_type: str = MERGE_PATCH
    subresource: str = "status"
    admits: bool = False  # operators create no pods until the phase says Inqueue
    incumbent: bool = False  # a pod of another scheduler in such a group shows a running Volcano


# A pod that names groups of several APIs belongs to the first.
GROUP_APIS = (
    GroupApi(
        kind=kinds.VOLCANO_GROUP,
        suffix="",
        group_name=lambda pod: pod.metadata.annotations.get(keys.GROUP_NAME),
        wire=volcano.GroupObject,
        read=volcano.read_group,
        salvage=volcano.broken_group,
        observed=volcano.group_observed,
        report=volcano.group_report,
        status_patch=volcano.group_status_patch,
        subresource="",
        admits=True,
        incumbent=True,
    ),
    GroupApi(
        kind=kinds.COSCHEDULING_GROUP,
        suffix=coscheduling.SUFFIX,
        group_name=lambda pod: pod.metadata.labels.get(keys.COSCHEDULING_GROUP),
        wire=coscheduling.GroupObject,
        read=coscheduling.read,
        salvage=coscheduling.broken,
        observed=coscheduling.observed,
        report=coscheduling.report,
        status_patch=lambda report, *_: report.without_conditions(),
    ),
    GroupApi(
        kind=kinds.NATIVE_GROUP,
        suffix=native_group.SUFFIX,
        group_name=native_group.group_name,
        wire=native_group.GroupObject,
        read=native_group.read,
        salvage=native_group.broken,
        observed=native_group.observed,
        report=native_group.report,
        status_patch=native_group.status_patch,
        preempted_patch=native_group.preempted_patch,
        patch_type=STRATEGIC_PATCH,
    ),
)
BY_KIND = {each.kind: each for each in GROUP_APIS}


def api_of(key: str) -> GroupApi:
    """Returns the API of the group that has this key."""
    _, slash, api = key.partition("/")[2].partition("/")
    return next(each for each in GROUP_APIS if each.suffix == slash + api)


def subject_of(group: Group) -> Subject | None:
    """Events about a group go to its PodGroup, or to the workload that it is derived from."""
    if group.derived:
        return group.subject
    return Subject(api_of(group.key).kind, "/".join(group.key.split("/")[:2]), group.uid)
