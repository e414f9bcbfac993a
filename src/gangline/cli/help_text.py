"""A command's help, laid out as kubectl's is. Typer's own shows Python types and cuts flags."""

import textwrap
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand

_BY_TYPE = {Path: "FILE", int: "N", float: "N"}


class Command(TyperCommand):
    def get_short_help_str(self, limit: int = 0) -> str:
        """The list of commands has the whole first sentence of each."""
        return " ".join((self.help or "").split()).partition(". ")[0].removesuffix(".") + "."

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(self._title, self._shown(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        indent = " " * 6
        lines = textwrap.TextWrapper(formatter.width, indent, indent, break_on_hyphens=False)
        for kind in ("argument", "option"):
            if shown := [each for each in self._shown(ctx, kind) if each.help or kind == "option"]:
                formatter.write(f"\n{kind.title()}s:\n")
            for each in shown:
                about = lines.wrap(f"{each.help or ''} {_default(each)}".strip())
                formatter.write("\n".join([f"  {self._title(each)}", *about, ""]))

    def _shown(self, ctx: Any, kind: str) -> list[Any]:
        params: list[Any] = self.get_params(ctx)
        return [each for each in params if each.param_type_name == kind and not each.hidden]

    def _title(self, param: Any) -> str:
        if param.param_type_name == "argument":
            return str(param.metavar or param.name.upper())
        flags = ", ".join([*sorted(param.opts, key=len), *param.secondary_opts])
        return flags if param.is_flag else f"{flags} {param.metavar or self._value(param)}"

    def _value(self, param: Any) -> str:
        hint = get_type_hints(self.callback)[param.name]
        while inner := get_args(hint):  # as in list[str] | None
            hint = inner[0]
        if isinstance(hint, type) and issubclass(hint, Enum):
            return "|".join(each.value for each in hint)
        return _BY_TYPE.get(hint) or str(max(param.opts, key=len).rpartition("-")[2].upper())


def _default(param: Any) -> str:
    if param.required:
        return "Required." if param.param_type_name == "option" else ""
    value = param.show_default if isinstance(param.show_default, str) else param.default
    value = "on" if value is True else getattr(value, "value", value)
    sources = [f"${param.envvar}" if param.envvar else "", str(value or "")]
    return f"Default: {', or else '.join(filter(None, sources))}." if any(sources) else ""
