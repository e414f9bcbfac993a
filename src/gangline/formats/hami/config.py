"""HAMi's device config file, which renames resources and sets their defaults."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gangline.formats.hami.vendors import LARGEST, ROWS, Template, Vendor, Vendors, ascend, iluvatar
from gangline.formats.wire import Wire
from gangline.model.errors import InvalidError

_Amount = Annotated[int, Meta(ge=0, le=LARGEST)]
_Size = Annotated[int, Meta(gt=0, le=LARGEST)]
_Word = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]*$")]
_Section = dict[str, Any]

_NAME_FIELDS = ("count", "memory", "cores", "percentage", "priority")
_NVIDIA_KEYS = ("resourceMemoryPercentageName", "resourcePriorityName")
# Settings that edit a pod as it is created, with the values at which they do nothing.
_WEBHOOK_SETTINGS = {"overwriteEnv": False, "gpuCorePolicy": "default", "runtimeClassName": ""}


class _Defaults(Wire):
    memory_factor: _Amount = 1
    default_memory: _Amount = 0
    default_cores: Annotated[int, Meta(ge=0, le=100)] = 0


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
}


def read_device_config(document: object) -> tuple[Vendors, list[str]]:
    """The vendors, and warnings. What the file omits keeps its default. Raises InvalidError."""
    sections = _convert(document or {}, _Section, "")
    if "apiVersion" in sections:
        raise InvalidError("apiVersion", "give the ConfigMap's device-config.yaml, not a manifest")
    known = {row.section for row in ROWS}
    warnings = [f"{name}: unknown vendor, ignored" for name in sections if name not in known]
    if isinstance(npus := sections.get("vnpus"), dict) and npus.get("hamiVnpuCore"):
        warnings.append("vnpus.hamiVnpuCore: soft splitting is not supported; templates are used")
    rows = []
    for row, section, field in _rows(sections):
        rows.append(_configured(row, section, field))
        warnings += (f"{field}.{text}" for text in _without_effect(section))
    names = Counter(name for row in rows if row.count for name in (row.count, *row.details))
    for name, uses in names.items():
        if uses > 1:
            raise InvalidError("", f"the resource {name} has two meanings")
    return Vendors(rows), list(dict.fromkeys(warnings))


def _without_effect(section: _Section) -> Iterator[str]:
    """Most keys that we do not read are the device plugins', so only a near miss is suspect."""
    for key, value in section.items():
        if key in _WEBHOOK_SETTINGS and value not in (_WEBHOOK_SETTINGS[key], None, ""):
            yield f"{key}: takes effect only through HAMi's webhook"
        elif key not in _KEYS and (meant := get_close_matches(key, sorted(_KEYS), 1, 0.9)):
            yield f"{key}: unknown, ignored; did you mean {meant[0]}?"


def _rows(sections: _Section) -> list[tuple[Vendor, _Section, str]]:
    """Each row with its part of the file. A list of chips replaces the built-in list."""
    npus = _convert(sections.get("vnpus") or {}, _Section | list[Any], "vnpus")
    lists = {
        "iluvatars": sections.get("iluvatars"),
        "vnpus": npus.get("configs") if isinstance(npus, dict) else npus,
    }
    rows = []
    for row in ROWS:
        if row.section not in lists:
            section = _convert(sections.get(row.section) or {}, _Section, row.section)
            rows.append((row, section, row.section))
        elif lists[row.section] is None:
            rows.append((row, {}, row.section))
    for name, chips in lists.items():
        for i, chip in enumerate(_convert(chips or [], list[_Section], name)):
            field = f"{name}[{i}]"
            rows.append((_chip(name, chip, field), chip, field))
    return rows


def _chip(section: str, chip: _Section, field: str) -> Vendor:
    if section == "iluvatars":
        return iluvatar(_convert(chip, _Chip, field).common_word)
    npu = _convert(chip, _Npu, field)
    templates = {template.name: template.memory for template in npu.templates or ()}
    if not all(0 < memory <= npu.memory_allocatable for memory in templates.values()):
        raise InvalidError(f"{field}.templates", "memory must be from 1 to memoryAllocatable")
    pairs = npu.super_pod and npu.common_word == "Ascend910C"
    return ascend(npu.common_word, npu.memory_allocatable, templates, npu.memory_capacity, pairs)


def _configured(row: Vendor, section: _Section, field: str) -> Vendor:
    keys = row.config_keys + (_NVIDIA_KEYS if row.section == "nvidia" else ())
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
    return replace(row, **changes)


def _convert(value: object, wanted: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, wanted, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        raise InvalidError(field + inner.rstrip("`"), problem.replace("`", "")) from None
