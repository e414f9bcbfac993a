"""What a claim needs once its classes are known, and the allocation that meets it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from gangline.engine.plugins.dra.cel import (
    MOST_PER_DEVICE,
    MOST_TO_COMPILE,
    TOO_COSTLY,
    TOO_LARGE,
    selector,
)
from gangline.model.devices import (
    Allocation,
    Amounts,
    Ask,
    ClaimSpec,
    Config,
    Device,
    DeviceClass,
    DeviceToleration,
    Result,
    names_request,
)
from gangline.model.selectors import NodeSelector, NodeTerm, Requirement, tolerated


class DeviceFilter(Struct, frozen=True, gc=False, cache_hash=True):
    """This says which devices suit a request, used or not. The class's selectors come first."""

    selectors: tuple[str, ...]
    capacity: Amounts = ()
    tolerations: tuple[DeviceToleration, ...] = ()
    # An attribute that a request's devices must have in common, and how many devices those are.
    together: tuple[str, int] | None = None

    def selects(self, device: Device) -> bool | str:
        """Whether a device is of the right kind and size, or a selector's error."""
        return self.judge(device, set())[0]

    def judge(self, device: Device, paid: set[Hashable]) -> tuple[bool | str, int]:
        """This is `selects` with its work, less that of evaluations in `paid`, which it adds to."""
        work, cost = 2 + len(device.taints) * len(self.tolerations) // 2, 0
        if device.unsupported:
            return False, work
        for expression in self.selectors:
            compiled = selector(expression)
            content = compiled.content(device)
            verdict, own = compiled.evaluate(content)
            work += 3 if (expression, content) in paid else own
            paid.add((expression, content))
            if (cost := cost + own) > MOST_PER_DEVICE:
                verdict = TOO_COSTLY
            if isinstance(verdict, str):
                text = " ".join(expression.split())
                text = text if len(text) <= 120 else f"{text[:120]}..."
                return f"selector `{text}` fails on device {'/'.join(device.id)}: {verdict}", work
            if not verdict:
                return False, work
        return self._is_large_enough(device), work

    def _is_large_enough(self, device: Device) -> bool:
        for name, asked in self.capacity:
            capacity = device.capacity.get(name)
            taken = capacity.portion(asked) if capacity and device.shareable else asked
            if capacity is None or taken is None or taken > capacity.value:
                return False
        return True

    def tolerates(self, device: Device) -> bool:
        return all(tolerated(taint, self.tolerations) for taint in device.taints)

    def share(self, device: Device) -> Amounts | None:
        """What is taken of each capacity of a selected device, or None when it is taken whole."""
        if not device.shareable:
            return None
        asked = dict(self.capacity)
        return tuple(
            (name, device.capacity[name].portion(asked.get(name)) or 0)
            for name in sorted(device.capacity)
        )


Pick = tuple[Ask, Device, Amounts | None]


class Demand:
    """A demand is a claim's spec with its DeviceClasses. `demand` returns equal ones as one."""

    def __init__(self, spec: ClaimSpec, classes: tuple[DeviceClass, ...]) -> None:
        self.spec = spec
        self.classes = {each.key: each for each in classes}
        self.filters = {
            ask: DeviceFilter(
                self.classes[ask.device_class].selectors + ask.selectors,
                ask.capacity,
                ask.tolerations,
                _together(spec, ask),
            )
            for ask in spec.asks
        }
        expressions = (text for each in self.filters.values() for text in each.selectors)
        problems = (each.problem for each in classes if each.problem)
        problem, self.work = _compile(dict.fromkeys(expressions))
        self.problem = next(problems, problem)

    def allocation(self, picks: Sequence[Pick], node: str) -> Allocation:
        results = tuple(
            Result(
                ask.name,
                device.id,
                ask.admin,
                share,
                device.binding_conditions,
                device.failure_conditions,
                device.skipped_operations,
            )
            for ask, device, share in picks
        )
        nodes = _nodes([device for _, device, _ in picks], node)
        return Allocation(results, nodes, self._config([*dict.fromkeys(p[0] for p in picks)]))

    def _config(self, chosen: list[Ask]) -> tuple[Config, ...]:
        """The classes' entries come first, so that a driver lets the claim's override them."""
        users: dict[str, tuple[str, ...]] = {}
        for ask in chosen:
            users[ask.device_class] = (*users.get(ask.device_class, ()), ask.name)
        from_classes = [
            Config(opaque, requests, from_class=True)
            for name, requests in users.items()
            for opaque in self.classes[name].config
        ]
        from_claim = [
            each
            for each in self.spec.config
            if not each.requests or any(names_request(each.requests, ask.name) for ask in chosen)
        ]
        return (*from_classes, *from_claim)


def demand(spec: ClaimSpec, classes: Mapping[str, DeviceClass]) -> Demand:
    """Raises KeyError with the name of a missing class."""
    names = dict.fromkeys(ask.device_class for each in spec.requests for ask in each)
    return _demand(spec, tuple(classes[name] for name in names))


_demand = lru_cache(maxsize=1024)(Demand)


def _compile(expressions: Iterable[str]) -> tuple[str, int]:
    """This returns the first problem, if there is one, and the work that it took."""
    work = 0
    for text in expressions:
        compiled = selector(text)
        work += compiled.work_to_compile
        if problem := compiled.problem or (work > MOST_TO_COMPILE and TOO_LARGE):
            return f"selector `{' '.join(text.split())[:120]}` does not compile: {problem}", work
    return "", work


def _together(spec: ClaimSpec, ask: Ask) -> tuple[str, int] | None:
    if ask.count and ask.count > 1:
        for each in spec.constraints:
            if not each.distinct and names_request(each.requests, ask.name):
                return each.attribute, ask.count
    return None


def _nodes(devices: list[Device], node: str) -> NodeSelector | None:
    if any(isinstance(device.reach, str) or device.binds_to_node for device in devices):
        return (NodeTerm(names=(Requirement("metadata.name", "In", (node,)),)),)
    terms = [device.reach for device in devices if isinstance(device.reach, NodeTerm)]
    labels = dict.fromkeys(requirement for term in terms for requirement in term.labels)
    names = dict.fromkeys(requirement for term in terms for requirement in term.names)
    return (NodeTerm(tuple(labels), tuple(names)),) if terms else None
