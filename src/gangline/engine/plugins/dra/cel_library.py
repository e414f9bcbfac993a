"""The CEL runtime, with the functions that Kubernetes adds to it.

The runtime has no opaque types. A quantity or a version is a map whose one key names its kind and
whose value is canonical, so that `==` compares by value and `<` is an error, as in Kubernetes.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import re2
from cel_expr_python import cel

from gangline.model.devices import NANO, Attribute, nanos

_Opaque = dict[str, bytes]

# The work of one evaluation, of one call back into Python, and of one step of a comprehension.
_RUN_WORK, _CALL_WORK, _STEP_WORK = 20, 5, 2
_PATTERN_BYTES = 2**18

_EXTENSIONS = ("optional", "bindings", "strings", "lists", "sets", "two-var-comprehensions")
_NUMBER = r"(?:0|[1-9]\d{0,18})"
_LABEL = rf"(?:{_NUMBER}|\d*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"({_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_LABEL}(?:\.{_LABEL})*)?)"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?",
    re.ASCII,
)
_LOOSE_SEMVER = re.compile(r"v?(\d{1,19})(?:\.(\d{1,19})(?:\.(\d{1,19})([-+].*)?)?)?", re.ASCII)
_STATUS = re.compile(
    r"\b[A-Z_]{7,}: |ERROR: <input>:-?\d+:-?\d+: | \[[A-Z_]+\]| \(in container ''\)"
)


class _Allowance:
    """Counts down the work that the running evaluation may still do. The runtime has no count."""

    left = 0

    def take(self, work: int) -> bool:
        self.left -= work
        return self.left >= 0

    def counting(self, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            sizes = (len(each) for each in arguments if isinstance(each, str | list))
            if not self.take(_CALL_WORK + sum(sizes) // 4):
                raise ValueError("it costs too much")
            return function(*arguments)

        return call


_allowance = _Allowance()


def _quantity(amount: int) -> _Opaque:
    return {"quantity": str(amount).encode()}


def _amount(value: _Opaque | int) -> int:
    if isinstance(value, int):
        return value * NANO
    if "quantity" not in value:
        raise ValueError("expected a quantity")
    return int(value["quantity"])


def _is_integer(value: _Opaque) -> bool:
    whole, rest = divmod(_amount(value), NANO)
    return not rest and -(2**63) <= whole < 2**63


def _as_integer(value: _Opaque) -> int:
    if not _is_integer(value):
        raise ValueError("the quantity is not an integer")
    return _amount(value) // NANO


def _semver(text: str, normalize: bool = False) -> _Opaque:
    if normalize and (loose := _LOOSE_SEMVER.fullmatch(text)):
        *numbers, rest = loose.groups("")
        text = ".".join(str(int(number or 0)) for number in numbers) + rest
    if not (match := _SEMVER.fullmatch(text)):
        raise ValueError(f"{text[:80]!r} is not a semantic version")
    return {"semver": match[1].encode()}


def _precedence(value: _Opaque) -> tuple[Any, ...]:
    if "semver" not in value:
        raise ValueError("expected a semantic version")
    release, _, early = bytes(value["semver"]).decode().partition("-")
    labels = [(0, int(label)) if label.isdigit() else (1, label) for label in early.split(".")]
    return (*map(int, release.split(".")), not early, labels)


def _compare(left: _Opaque, right: _Opaque) -> int:
    key: Callable[[_Opaque], Any] = _precedence if "semver" in left else _amount
    return int(key(left) > key(right)) - int(key(left) < key(right))


def _parses(parse: Callable[..., object]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except ValueError:
            return False
        return True

    return test


def _search(text: str, pattern: str) -> Iterator[str]:
    options = re2.Options()
    options.log_errors, options.max_mem = False, _PATTERN_BYTES
    try:
        compiled = re2.compile(pattern, options)
    except re2.error:
        _allowance.take(_PATTERN_BYTES // 64)  # it may have been found too large only at the end
        raise ValueError(f"{pattern[:80]!r} is too large, or is no regular expression") from None
    if _allowance.take(20 + compiled.programsize * (3 + len(text) // 64)):
        for match in compiled.finditer(text):
            if not _allowance.take(_CALL_WORK):
                return
            yield match.group(0)


def _matches(text: str, pattern: str) -> bool:
    return next(_search(text, pattern), None) is not None


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    found = list(_search(text, pattern))
    return found if limit < 0 else found[:limit]


def _includes(attribute: object, wanted: object) -> bool:
    values = attribute if isinstance(attribute, list) else [attribute]
    return any(type(each) is type(wanted) and each == wanted for each in values)


def _functions() -> list[cel.FunctionDecl]:
    text, whole, truth = cel.Type.STRING, cel.Type.INT, cel.Type.BOOL
    opaque, any_list = cel.Type.Map(text, cel.Type.DYN), cel.Type.List(cel.Type.DYN)
    # A leading dot marks a member function.
    table: list[tuple[str, list[cel.Type], cel.Type, Callable[..., object]]] = [
        ("quantity", [text], opaque, lambda spelled: _quantity(nanos(spelled))),
        ("isQuantity", [text], truth, _parses(nanos)),
        ("sign", [opaque], whole, lambda value: _compare(value, _quantity(0))),
        (".sign", [opaque], whole, lambda value: _compare(value, _quantity(0))),
        (".isInteger", [opaque], truth, _is_integer),
        (".asInteger", [opaque], whole, _as_integer),
        (".asApproximateFloat", [opaque], cel.Type.DOUBLE, lambda value: _amount(value) / NANO),
        (".compareTo", [opaque, opaque], whole, _compare),
        (".isGreaterThan", [opaque, opaque], truth, lambda a, b: _compare(a, b) > 0),
        (".isLessThan", [opaque, opaque], truth, lambda a, b: _compare(a, b) < 0),
        (".major", [opaque], whole, lambda value: _precedence(value)[0]),
        (".minor", [opaque], whole, lambda value: _precedence(value)[1]),
        (".patch", [opaque], whole, lambda value: _precedence(value)[2]),
        (".find", [text, text], text, lambda *pair: "".join(_find_all(*pair)[:1])),
        (".findAll", [text, text], cel.Type.List(text), _find_all),
        (".findAll", [text, text, whole], cel.Type.List(text), _find_all),
        ("_matches", [text, text], truth, _matches),
        ("._matches", [text, text], truth, _matches),
        (".isSorted", [any_list], truth, lambda items: sorted(items) == items),
        (".sum", [any_list], cel.Type.DYN, sum),
        (".min", [any_list], cel.Type.DYN, min),
        (".max", [any_list], cel.Type.DYN, max),
    ]
    for other in (opaque, whole):
        table.append((".add", [opaque, other], opaque, lambda a, b: _quantity(_sum(a, b, 1))))
        table.append((".sub", [opaque, other], opaque, lambda a, b: _quantity(_sum(a, b, -1))))
    scalars = whole, truth, text, opaque
    table += [
        (".includes", [a, b], truth, _includes) for a in (any_list, *scalars) for b in scalars
    ]
    for parameters in ([text], [text, truth]):
        table.append(("semver", parameters, opaque, _semver))
        table.append(("isSemver", parameters, truth, _parses(_semver)))
    table = [(name, given, result, _allowance.counting(f)) for name, given, result, f in table]
    table.append(
        ("_step", [whole], truth, lambda tokens: _allowance.take(_STEP_WORK + tokens // 8))
    )
    table.append(("_size", [whole], whole, lambda size: size * _allowance.take(abs(size))))
    overloads: dict[str, list[cel.Overload]] = {}
    for i, (name, parameters, result, function) in enumerate(table):
        overload = cel.Overload(f"k8s_{i}", result, parameters, name[0] == ".", function)
        overloads.setdefault(name.lstrip("."), []).append(overload)
    return [cel.FunctionDecl(name, each) for name, each in overloads.items()]


def _sum(left: _Opaque, right: _Opaque | int, sign: int) -> int:
    return _amount(left) + sign * _amount(right)


@cache
def _environment() -> cel.Env:
    listed = ", ".join(f"{{name: {name}}}" for name in _EXTENSIONS)
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(f"extensions: [{listed}]"),
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        functions=_functions(),
    )


def _plain(error: object) -> str:
    # The library names the function that these macros expand to, which no user has written.
    text = str(error).replace("cel.@mapInsert", "transformMap or transformMapEntry")
    return _STATUS.sub("", text).strip().partition("\n")[0][:200]


def compile_test(expression: str) -> cel.Expression:
    """Raises ValueError."""
    try:
        return _environment().compile(expression)
    except RuntimeError as error:
        raise ValueError(_plain(error)) from None


def _by_domain(values: Iterable[tuple[str, object]]) -> dict[str, dict[str, object]]:
    domains: dict[str, dict[str, object]] = {}
    for qualified, value in values:
        domain, _, name = qualified.partition("/")
        domains.setdefault(domain, {})[name] = value
    return domains


def _attribute(kind: str, value: object) -> object:
    if isinstance(value, tuple):
        return [_attribute(kind, each) for each in value]
    return _semver(str(value)) if kind == "version" else value


def run(program: cel.Expression, most: int, *device: Any) -> tuple[bool | str, int]:
    """This returns the verdict and its work. Past `most`, it stops, and the verdict is void."""
    _allowance.left = most - _RUN_WORK
    return _verdict(program, *device), most - _allowance.left


def _verdict(
    program: cel.Expression,
    driver: str,
    attributes: Iterable[tuple[str, Attribute]],
    capacity: Iterable[tuple[str, int]],
    shareable: bool,
) -> bool | str:
    """The verdict on a device, or an error's text."""
    try:
        device = {
            "driver": driver,
            "allowMultipleAllocations": shareable,
            "attributes": _by_domain(
                (name, _attribute(*attribute)) for name, attribute in attributes
            ),
            "capacity": _by_domain((name, _quantity(amount)) for name, amount in capacity),
        }
        result = program.eval(data={"device": device})
    except (RuntimeError, ValueError) as error:
        return _plain(error)
    if result.type() == cel.Type.BOOL:
        return bool(result.value())
    if result.type() == cel.Type.ERROR:
        return _plain(result.value()) or "it failed"
    return f"it gives {result.type().name().lower()}, not bool"
