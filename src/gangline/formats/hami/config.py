"""HAMi's device config file, which renames resources and sets their defaults."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gangline.formats.documents import parse_settings
from gangline.formats.hami.protocol import LARGEST, Edits, Geometry, Template, Vendor
from gangline.formats.hami.requests import POLICY_WORDS
from gangline.formats.hami.stated import chosen
from gangline.formats.hami.vendors import ROWS, Vendors, ascend, iluvatar
from gangline.formats.wire import Wire
from gangline.model.errors import InvalidError

_Amount = Annotated[int, Meta(ge=0, le=LARGEST)]
_Size = Annotated[int, Meta(gt=0, le=LARGEST)]
_Word = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]*$")]
_Section = dict[str, Any]

_NAME_FIELDS = ("count", "memory", "cores", "percentage", "priority")
_NVIDIA_KEYS = ("resourceMemoryPercentageName", "resourcePriorityName")
_FILE_NAME = "device-config.yaml"
# Settings that edit a pod as it is created, with the values at which they do nothing.
_WEBHOOK_SETTINGS = {"overwriteEnv": False, "gpuCorePolicy": "default", "runtimeClassName": ""}
_LABEL = re.compile(r"\s*([-\w./]+)=([-\w.]*)\s*", re.ASCII)


class _Defaults(Wire):
    memory_factor: _Amount = 1
    default_memory: _Amount = 0
    default_cores: Annotated[int, Meta(ge=0, le=100)] = 0
    default_count: _Amount = msgspec.field(name="defaultGPUNum", default=1)
    overwrite_env: bool | None = None
    gpu_core_policy: Literal["", "default", "force", "disable"] | None = None
    runtime_class_name: str | None = None
    sgpu_topology_aware: bool | None = None


class _Instances(Wire):
    name: str
    memory: _Size
    count: Annotated[int, Meta(gt=0, le=8)]


class _Geometry(Wire):
    # It is written into a card's id, before a hyphen.
    group: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.]+\Z")]
    geometries: Annotated[tuple[_Instances, ...], Meta(max_length=8)]


class _Model(Wire):
    models: tuple[str, ...]
    allowed_geometries: tuple[_Geometry, ...]


class _Volcano(Wire):
    """Under Volcano's plugin, a card's memory and a pod's are both in units of the factor."""

    gpu_memory_factor: _Amount = 1
    known_mig_geometries: tuple[_Model, ...] | None = None

    def geometries(self) -> Iterator[Geometry]:
        unit = max(self.gpu_memory_factor, 1)
        for model in self.known_mig_geometries or ():
            for geometry in model.allowed_geometries:
                instances = (
                    Template(kind.name, max(kind.memory // unit, 1))
                    for kind in geometry.geometries
                    for _ in range(kind.count)
                )
                yield Geometry(model.models, geometry.group, tuple(instances))


class _Chip(Wire):
    common_word: _Word


class _Npu(_Chip):
    memory_allocatable: _Size
    memory_capacity: _Amount = 0
    super_pod: bool = False
    templates: tuple[Template, ...] | None = None


_KEYS = {
    *_NVIDIA_KEYS,
    *(key for row in ROWS for key in row.config_keys),
    *_Defaults.__struct_encode_fields__,
    *_Npu.__struct_encode_fields__,
    *_Volcano.__struct_encode_fields__,
}


def read_device_config(document: object, webhook: bool = False) -> tuple[Vendors, list[str]]:
    """The vendors, and warnings. What the file omits keeps its default. Raises InvalidError."""
    sections = _convert(document or {}, _Section, "")
    if "apiVersion" in sections or "kind" in sections:
        sections = _unwrapped(sections)
    known = {row.section for row in ROWS}
    warnings = [f"{name}: unknown vendor, ignored" for name in sections if name not in known]
    rows = []
    for row, section, field in _rows(sections):
        rows.append(_configured(row, section, field))
        warnings += (f"{field}.{text}" for text in _without_effect(section, webhook))
    names = Counter(name for row in rows if row.count for name in (row.count, *row.details))
    for name, uses in names.items():
        if uses > 1:
            raise InvalidError("", f"the resource {name} has two meanings")
    return Vendors(rows), list(dict.fromkeys(warnings))


def with_flags(vendors: Vendors, policies: Mapping[str, str], node_selector: str) -> Vendors:
    """This adds the flags of HAMi's scheduler. A policy's flag is named like its annotation."""
    for key, known in POLICY_WORDS.items():
        try:
            chosen(policies, key, known)
        except InvalidError as error:
            raise InvalidError(f"--{key.partition('/')[2]}", error.problem) from None
    labels = {}
    for pair in filter(None, node_selector.split(",")):
        if not (match := _LABEL.fullmatch(pair)):
            raise InvalidError("--node-label-selector", f"{pair[:80]!r} is not KEY=VALUE")
        labels[match[1]] = match[2]
    return Vendors(vendors.rows, {key: text for key, text in policies.items() if text}, labels)


def _unwrapped(manifest: _Section) -> _Section:
    if manifest.get("kind") != "ConfigMap":
        raise InvalidError("kind", "expected a device config, or its ConfigMap")
    files = _convert(manifest.get("data") or {}, dict[str, str], "data")
    if _FILE_NAME not in files:
        raise InvalidError("data", f"has no key {_FILE_NAME}")
    try:
        inner = parse_settings(files[_FILE_NAME].encode(errors="replace"))
    except InvalidError as error:
        raise InvalidError(f"data[{_FILE_NAME}]", str(error)) from None
    sections: _Section = _convert(inner or {}, _Section, f"data[{_FILE_NAME}]")
    return sections


def _without_effect(section: _Section, webhook: bool) -> Iterator[str]:
    """Most keys that we do not read are the device plugins', so only a near miss is suspect."""
    for key, value in section.items():
        if not webhook and value not in (_WEBHOOK_SETTINGS.get(key, value), None, ""):
            yield f"{key}: takes effect only through the webhook that routes pods"
        elif key not in _KEYS and (meant := get_close_matches(key, sorted(_KEYS), 1, 0.9)):
            yield f"{key}: unknown, ignored; did you mean {meant[0]}?"


def _rows(sections: _Section) -> list[tuple[Vendor, _Section, str]]:
    """Each row with its part of the file. A list of chips replaces the built-in list."""
    npus = _convert(sections.get("vnpus") or {}, _Section | list[Any], "vnpus")
    lists = {
        "iluvatars": sections.get("iluvatars"),
        "vnpus": npus.get("configs") if isinstance(npus, dict) else npus,
    }
    # Volcano's plugin has a file of the same form, whose `nvidia` is about its own resources.
    nvidia = _convert(sections.get("nvidia") or {}, _Section, "nvidia")
    for_volcano = str(nvidia.get("resourceCountName")).startswith("volcano.sh/")
    soft = isinstance(npus, dict) and _convert(
        npus.get("hamiVnpuCore") or False, bool, "vnpus.hamiVnpuCore"
    )
    rows = []
    for row in ROWS:
        if row.volcano or row.section == "nvidia":
            rows.append((row, nvidia if row.volcano == for_volcano else {}, "nvidia"))
        elif row.section not in lists:
            section = _convert(sections.get(row.section) or {}, _Section, row.section)
            rows.append((row, section, row.section))
        elif lists[row.section] is None:
            rows.append((row, {}, row.section))
    for name, chips in lists.items():
        for i, chip in enumerate(_convert(chips or [], list[_Section], name)):
            field = f"{name}[{i}]"
            rows.append((_chip(name, chip, field), chip, field))
    return [
        (replace(row, soft=soft) if row.section == "vnpus" else row, part, field)
        for row, part, field in rows
    ]


def _chip(section: str, chip: _Section, field: str) -> Vendor:
    if section == "iluvatars":
        return iluvatar(_convert(chip, _Chip, field).common_word)
    npu = _convert(chip, _Npu, field)
    templates = {template.name: template.memory for template in npu.templates or ()}
    if not all(0 < memory <= npu.memory_allocatable for memory in templates.values()):
        raise InvalidError(f"{field}.templates", "memory must be from 1 to memoryAllocatable")
    row = ascend(npu.common_word, npu.memory_allocatable, templates, npu.memory_capacity)
    return replace(row, modules=row.modules and npu.super_pod)


def _configured(row: Vendor, section: _Section, field: str) -> Vendor:
    keys = row.config_keys + (_NVIDIA_KEYS if row.word == "NVIDIA" else ())
    changes: dict[str, Any] = {
        name: _convert(section[key] or "", str, f"{field}.{key}")
        for name, key in zip(_NAME_FIELDS, keys, strict=False)
        if key in section
    }
    defaults = _convert(section, _Defaults, field)
    changes["memory_unit_mib"] = row.memory_unit_mib * max(defaults.memory_factor, 1)
    if row.section == "nvidia":
        changes["default_memory_mib"] = defaults.default_memory
        changes["default_cores"] = defaults.default_cores
    if row.volcano:
        changes["geometries"] = tuple(_convert(section, _Volcano, field).geometries())
    if row.hook == "metax":
        changes["prefers_one_group"] = bool(defaults.sgpu_topology_aware)
    if any(row.hidden):
        changes["edits"] = Edits(
            defaults.default_count if row.edits.default_count else 0,
            defaults.runtime_class_name or "",
            (defaults.gpu_core_policy or "").replace("default", ""),
            bool(defaults.overwrite_env),
        )
    return replace(row, **changes)


def _convert(value: object, wanted: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, wanted, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        raise InvalidError(field + inner.rstrip("`"), problem.replace("`", "")) from None
