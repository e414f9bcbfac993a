"""The `workloads` key of the configuration file, which adds kinds and turns them off."""

from typing import Annotated

import msgspec
from msgspec import Meta

from gangline.formats.wire import Wire
from gangline.formats.workloads import custom
from gangline.formats.workloads.table import ROWS, is_named
from gangline.model.errors import InvalidError
from gangline.model.policy import CustomKind, WorkloadKinds

_Name = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9]*\Z")]
_ApiVersion = Annotated[str, Meta(pattern=r"^[a-z0-9][-a-z0-9.]*/v[a-z0-9]+\Z")]
_Path = Annotated[str, Meta(pattern=r"^spec(\.[A-Za-z0-9_]+){1,16}\Z")]


class _Role(Wire, forbid_unknown_fields=True):
    name: str
    template: _Path
    replicas: _Path = ""


class _Kind(Wire, forbid_unknown_fields=True):
    api_version: _ApiVersion
    kind: _Name
    plural: _Name
    replica_specs: _Path = ""
    roles: tuple[_Role, ...] = ()
    minimum: _Path = ""
    queue: _Path = ""
    priority_class: _Path = ""
    suspend: _Path = ""
    name_label: str = ""
    role_label: str = ""
    rank_label: str = ""


class Section(Wire, forbid_unknown_fields=True):
    disabled: tuple[str, ...] = ()
    kinds: tuple[_Kind, ...] = ()


def read(section: Section) -> WorkloadKinds:
    """Raises InvalidError."""
    for i, name in enumerate(section.disabled):
        if not any(is_named(row.kind, name) for row in ROWS):
            known = ", ".join(row.kind.name for row in ROWS)
            raise InvalidError(f"workloads.disabled[{i}]", f"{name[:80]!r} is not one of {known}")
    kinds = msgspec.convert(section.kinds, tuple[CustomKind, ...], from_attributes=True)
    for i, kind in enumerate(kinds):
        try:
            custom.wire_of(kind)
        except InvalidError as error:
            raise InvalidError(f"workloads.kinds[{i}]", error.problem) from None
        if not (kind.replica_specs or kind.roles):
            raise InvalidError(f"workloads.kinds[{i}]", "needs replicaSpecs or roles")
    return WorkloadKinds(section.disabled, kinds)
