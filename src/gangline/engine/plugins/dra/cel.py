"""Device selectors, which are CEL expressions over one variable, `device`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

from gangline.model.devices import Attribute, Device, qualified

_LONGEST = 10 * 1024

_STRING = r"""
    [bB]?[rR] (?: '''.*?''' | \"\"\".*?\"\"\" | '[^'\n]*' | "[^"\n]*" )
  | [bB]? (?: '''(?:\\.|[^\\])*?''' | \"\"\"(?:\\.|[^\\])*?\"\"\"
            | '(?:\\.|[^'\\\n])*' | "(?:\\.|[^"\\\n])*" )
"""
_TOKEN = re.compile(rf"//[^\n]* | {_STRING} | \w+ | \S", re.VERBOSE | re.DOTALL)
_PLAIN_STRING = re.compile(r"""(['"])([\w.-]+)\1""")
_MAPS = ("attributes", "capacity")

# What an expression can see of a device: driver, attributes, capacities, whether it is shareable.
_Content = tuple[str, tuple[tuple[str, Attribute], ...], tuple[tuple[str, int], ...], bool]


class Selector:
    """A compiled expression. `problem` says why it did not compile."""

    def __init__(self, expression: str) -> None:
        # The library is tens of megabytes of native code, which a cluster without DRA never loads.
        from gangline.engine.plugins.dra import cel_library

        self.problem = ""
        self._run: Callable[..., bool | str] | None = None
        self._names: tuple[str, ...] | None = None
        if len(expression) > _LONGEST:
            self.problem = f"it is longer than {_LONGEST} characters"
            return
        tokens = list(_TOKEN.finditer(expression))
        tokens = [token for token in tokens if not token[0].startswith("//")]
        self._names = _names_read([token[0] for token in tokens])
        try:
            program = cel_library.compile_test(_defaulted(expression, tokens))
            self._run = partial(cel_library.run, program)
        except ValueError as error:
            self.problem = str(error)

    def test(self, device: Device) -> bool | str:
        """Whether the device matches, or the error that it gives."""
        return _evaluate(self._run, self._content(device)) if self._run else self.problem

    def _content(self, device: Device) -> _Content:
        # Real devices all differ, if only by UUID. They are alike in what one expression reads.
        driver, attributes, names = device.id[0], device.attributes, self._names
        if names == ():
            return driver, (), (), device.shareable
        sizes = {qualified(name, driver): each.value for name, each in device.capacity.items()}
        if names is None:
            return driver, tuple(attributes.items()), tuple(sizes.items()), device.shareable
        return (
            driver,
            tuple((name, attributes[name]) for name in names if name in attributes),
            tuple((name, sizes[name]) for name in names if name in sizes),
            device.shareable,
        )


@lru_cache(maxsize=1024)
def selector(expression: str) -> Selector:
    return Selector(expression)


@lru_cache(maxsize=32768)
def _evaluate(run: Callable[..., bool | str], content: _Content) -> bool | str:
    return run(*content)


def _names_read(tokens: list[str]) -> tuple[str, ...] | None:
    """Every `domain/name` that an expression reads, or None if its text does not tell."""
    names = set()
    for i, token in enumerate(tokens):
        if token != "device":
            continue
        match [*tokens[i + 1 : i + 9], ""]:
            case [".", "driver" | "allowMultipleAllocations", *_]:
                pass
            case [".", "attributes" | "capacity", "[", domain, "]", ".", name, after, *_] if (
                (literal := _PLAIN_STRING.fullmatch(domain))
                and name.isidentifier()
                and after != "("
            ):
                names.add(f"{literal[2]}/{name}")
            case _:
                return None
    return tuple(sorted(names))


def _defaulted(expression: str, tokens: list[re.Match[str]]) -> str:
    """Make an unknown domain an empty map, as in Kubernetes. The library takes only plain dicts."""
    words = [token[0] for token in tokens]
    insertions: list[tuple[int, str]] = []
    is_domain: list[bool] = []
    for i, token in enumerate(tokens):
        follows_map = i >= 3 and words[i - 3 : i - 1] == ["device", "."] and words[i - 1] in _MAPS
        if token[0] == "[":
            is_domain.append(follows_map and words[i + 1 : i + 2] != ["?"])
            if is_domain[-1]:
                insertions.append((token.end(), "?"))
        elif token[0] == "]" and is_domain and is_domain.pop():
            insertions.append((token.end(), ".orValue(dyn({}))"))
    for at, text in reversed(insertions):
        expression = expression[:at] + text + expression[at:]
    return expression
