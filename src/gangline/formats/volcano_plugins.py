"""The plugins that a Volcano Job may name, and their flags."""

from collections.abc import Mapping, Sequence

from gangline.formats.templates import require, whole_number

Flag = str | int | bool
Flags = Mapping[str, Flag]

_MASTER_AND_WORKER = {"master": "master", "worker": "worker"}

# Each flag with its default, in the order that plugins are applied.
_DEFAULTS: dict[str, Flags] = {
    "env": {},
    "svc": {
        "publish-not-ready-addresses": False,
        "disable-network-policy": False,
        "inject-hosts-env": True,
    },
    "ssh": {
        "ssh-key-file-path": "/root/.ssh",
        "ssh-port": 22,
        "ssh-private-key": "",
        "ssh-public-key": "",
    },
    "mpi": {**_MASTER_AND_WORKER, "port": 22},
    "pytorch": {
        **_MASTER_AND_WORKER,
        "port": 23456,
        "wait-master-enabled": False,
        "wait-master-timeout": 300,
        "wait-master-image": "busybox:1.36.1",
    },
    "tensorflow": {role: role for role in ("ps", "worker", "chief", "evaluator")} | {"port": 2222},
    "ray": {
        "head": "head",
        "headContainer": "head",
        "worker": "worker",
        "workerContainer": "worker",
        "port": 6379,
        "dashboardPort": 8265,
        "clientPort": 10001,
    },
    "hcclrank": _MASTER_AND_WORKER,
}
_IMPLIED = {"mpi": ("svc", "ssh"), "pytorch": ("svc",), "tensorflow": ("svc",), "ray": ("svc",)}
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


def read(plugins: Mapping[str, Sequence[str]]) -> tuple[dict[str, Flags], list[str]]:
    """Every plugin in force with all its flags, and a warning for each argument left unused."""
    for name in plugins:
        require(name in _DEFAULTS, f"spec.plugins.{name}", f"is not one of {', '.join(_DEFAULTS)}")
    named = {*plugins, *(implied for name in plugins for implied in _IMPLIED.get(name, ()))}
    warnings: list[str] = []
    flags = {
        name: _flags(name, plugins.get(name, ()), warnings) for name in _DEFAULTS if name in named
    }
    return flags, warnings


def _flags(plugin: str, arguments: Sequence[str], warnings: list[str]) -> Flags:
    flags = dict(_DEFAULTS[plugin])
    rest = enumerate(arguments)
    for position, argument in rest:
        name, equals, text = argument.lstrip("-").partition("=")
        # An argument may be a private key, so a warning gives its position and never its text.
        field = f"spec.plugins.{plugin}[{position}]"
        if name not in flags or not argument.startswith("-"):
            warnings.append(f"{field} is ignored: the flags are {', '.join(flags) or 'none'}")
            continue
        if not equals:
            text = "true" if isinstance(flags[name], bool) else next(rest, (0, ""))[1]
        if (value := _like(flags[name], text)) is None:
            warnings.append(f"{field} is ignored: --{name} cannot take that value")
        else:
            flags[name] = value
    return flags


def _like(default: Flag, text: str) -> Flag | None:
    if isinstance(default, bool):
        return _BOOLEANS.get(text.lower())
    if isinstance(default, int):
        return whole_number(text)
    return text
