"""Shorthand for the OpenAPI schemas in a CustomResourceDefinition."""

from gangline.model.api import Json, Kind

TEXT: Json = {"type": "string"}
FLAG: Json = {"type": "boolean"}
# Kept whole and unchecked.
ANYTHING: Json = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def record(*required: str, **fields: Json) -> Json:
    schema: Json = {"type": "object", "properties": fields}
    return schema | {"required": list(required)} if required else schema


def list_of(item: Json, **rules: object) -> Json:
    return {"type": "array", "items": item, **rules}


def map_of(value: Json) -> Json:
    return {"type": "object", "additionalProperties": value}


def text(**rules: object) -> Json:
    return TEXT | rules


def one_of(choices: str, **rules: object) -> Json:
    return text(enum=choices.split(), **rules)


def integer(bits: int = 32, **rules: object) -> Json:
    return {"type": "integer", "format": f"int{bits}", **rules}


_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)"
_WORD = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"

COUNT = integer(minimum=0)
TEXTS = list_of(TEXT)
DNS_LABEL = text(maxLength=63, pattern=f"^{_WORD}$")
DNS_NAME = text(maxLength=253, pattern=rf"^{_WORD}(\.{_WORD})*$")
RESOURCES = map_of(
    {
        "x-kubernetes-int-or-string": True,
        "pattern": f"^{_NUMBER}([numk]|[KMGTPE]i|[MGTPE]|[eE]{_NUMBER})?$",
    }
)
LABEL_SELECTOR = record(
    matchLabels=map_of(TEXT),
    matchExpressions=list_of(record("key", "operator", key=TEXT, operator=TEXT, values=TEXTS)),
)


def define(
    kind: Kind, fields: Json, short_names: str = "", status_subresource: bool = True, **columns: str
) -> Json:
    """Each column is given as its type and its path."""
    columns["Age"] = "date .metadata.creationTimestamp"
    names: Json = {"kind": kind.name, "plural": kind.plural, "singular": kind.name.lower()}
    if short_names:
        names["shortNames"] = short_names.split()
    version = {
        "name": kind.api_version.rpartition("/")[2],
        "served": True,
        "storage": True,
        "subresources": {"status": {}} if status_subresource else {},
        "additionalPrinterColumns": [
            dict(zip(("name", "type", "jsonPath"), (name, *column.split()), strict=True))
            for name, column in columns.items()
        ],
        "schema": {"openAPIV3Schema": record(**fields)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": str(kind)},
        "spec": {
            "group": kind.group,
            "names": names,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "versions": [version],
        },
    }
