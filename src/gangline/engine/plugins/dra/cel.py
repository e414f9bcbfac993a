"""Device selectors, which are CEL expressions over one variable, `device`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise, zip_longest

from gangline.engine.work import MILLISECOND
from gangline.model.devices import Attribute, Device, qualified

_LONGEST = 10 * 1024
# Neither compiling nor evaluating can be paused, so each has a limit.
MOST_TO_COMPILE = 100 * MILLISECOND  # for the selectors of one claim
MOST_PER_DEVICE = 20 * MILLISECOND  # for the selectors of one request
TOO_COSTLY = f"the request's selectors pass the cost limit of {MOST_PER_DEVICE:,} for one device"
TOO_LARGE = "the claim's selectors are too large together"
_TOKEN_WORK = 8

_STRING = r"""
    [bB]?[rR] (?: '''.*?''' | \"\"\".*?\"\"\" | '[^'\n]*' | "[^"\n]*" )
  | [bB]? (?: '''(?:\\.|[^\\])*?''' | \"\"\"(?:\\.|[^\\])*?\"\"\"
            | '(?:\\.|[^'\\\n])*' | "(?:\\.|[^"\\\n])*" )
"""
_TOKEN = re.compile(rf"//[^\n]* | {_STRING} | \w+ | \S", re.VERBOSE | re.DOTALL)
_PLAIN_STRING = re.compile(r"""(['"])([\w.-]+)\1""")
_MAPS = ("attributes", "capacity")
_LOOPS = {
    *("all", "exists", "exists_one", "existsOne", "filter", "map", "sortBy"),
    *("transformList", "transformMap", "transformMapEntry"),
}

# What an expression can see of a device: driver, attributes, capacities, whether it is shareable.
_Content = tuple[str, tuple[tuple[str, Attribute], ...], tuple[tuple[str, int], ...], bool]
_Run = Callable[..., tuple[bool | str, int]]


class Selector:
    """A compiled expression. `problem` says why it did not compile."""

    def __init__(self, expression: str) -> None:
        # The library is tens of megabytes of native code, which a cluster without DRA never loads.
        from gangline.engine.plugins.dra import cel_library

        self.problem, self.work_to_compile = "", 0
        self._run: _Run | None = None
        self._names: tuple[str, ...] | None = None
        if len(expression) > _LONGEST:
            self.problem = f"it is longer than {_LONGEST} characters"
            return
        tokens = _tokens(expression)
        self._names = _names_read([token[0] for token in tokens])
        counted = _counted(_defaulted(expression, tokens))
        self.work_to_compile = _TOKEN_WORK * len(_tokens(counted))
        if self.work_to_compile > MOST_TO_COMPILE:
            self.problem = TOO_LARGE
            return
        try:
            self._run = partial(cel_library.run, cel_library.compile_test(counted), MOST_PER_DEVICE)
        except ValueError as error:
            self.problem = str(error)

    def evaluate(self, content: _Content) -> tuple[bool | str, int]:
        """This gives the match or the error, and the work, which no caching changes."""
        if self._run is None:
            return self.problem, 0
        verdict, work = _evaluate(self._run, content)
        work += self.work_to_compile // 200
        return TOO_COSTLY if work > MOST_PER_DEVICE else verdict, work

    def content(self, device: Device) -> _Content:
        """Real devices all differ, if only by UUID. They are alike in what one expression reads."""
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
def _evaluate(run: _Run, content: _Content) -> tuple[bool | str, int]:
    return run(*content)


def _tokens(expression: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(expression) if not token[0].startswith("//")]


def _counted(expression: str) -> str:
    """This makes loops, ranges and patterns report their work, and stop when there is too much."""
    tokens = _tokens(expression)
    words = [token[0] for token in tokens]
    before, after = [""] * len(words), [""] * len(words)
    # For each open bracket: the function that it calls, and where its present argument starts.
    calls: list[tuple[str, int]] = []
    for i, word in enumerate(words):
        if word in ("(", "[", "{"):
            is_method = word == "(" and i >= 2 and words[i - 2] == "."
            calls.append((words[i - 1] if is_method else "", i + 1))
            if word == "(" and i and words[i - 1] == "matches":
                before[i - 1] += "_"
        elif word in (",", ")", "]", "}") and calls:
            function, start = calls.pop()
            if function == "range" and i > start:
                before[start], after[i - 1] = f"_size({before[start]}", f"{after[i - 1]})"
            elif function in _LOOPS and i > start + 1:  # a lone word may be the loop's variable
                before[start] = f"_step({i - start})?({before[start]}"
                after[i - 1] += "):dyn(false)"
            if word == ",":
                calls.append((function, i + 1))
    gaps = (expression[a.end() : b.start()] for a, b in pairwise(tokens))
    return "".join(map("".join, zip_longest(before, words, after, gaps, fillvalue="")))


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
