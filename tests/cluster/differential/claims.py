"""Random DRA cases. Each has its own nodes, driver and classes, so many can share a cluster.

They stay clear of the differences from kube-scheduler 1.34 in docs/compatibility.md.
"""

import random
import uuid

from tests.support import build
from tests.support.dra import (
    allocated,
    ask,
    attribute,
    claim,
    device,
    device_class,
    device_slice,
    using,
)

TAINTS = [
    {"key": "sick", "value": "very", "effect": "NoSchedule"},
    {"key": "old", "effect": "NoExecute"},
]
TOLERATIONS = [
    {"key": "sick", "operator": "Exists"},
    {"key": "sick", "operator": "Equal", "value": "very", "effect": "NoSchedule"},
    {"key": "sick", "operator": "Equal", "value": "slightly"},
    {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30},
]
POLICIES = [
    None,
    {"default": "2Gi"},
    {"default": "4Gi", "validValues": ["2Gi", "4Gi", "8Gi"]},
    {"default": "1Gi", "validRange": {"min": "1Gi", "max": "7Gi", "step": "3Gi"}},
]


class Case:
    """One pod, named after the case, and all that decides whether it fits."""

    def __init__(self, seed):
        self.rng = rng = random.Random(f"dra {seed}")
        self.name = name = f"dra-{seed}"
        self.driver = f"{name}.example.com"
        self.nodes = [f"{name}-n{i}" for i in range(rng.choice([1, 1, 2, 3]))]
        # kube-scheduler charges a shared device's counters for each share, or not at all.
        self.sharing, self.counting = rng.choice([(1, 0), (0, 1), (0, 0)])
        # kube-scheduler keeps the counters of a device that a taint or a constraint then rejects.
        self.tainting = not self.counting and rng.random() < 0.4
        # kube-scheduler overbooks a shared device for `All`.
        self.asks_all = not self.sharing and rng.random() < 0.3
        self.manifests = [
            build.node(node, gpus=0, labels={"case": name, "rack": f"{name}-{i % 2}"})
            for i, node in enumerate(self.nodes)
        ]
        own = f"device.driver == '{self.driver}' && has({self.attribute('model')})"
        config = [self.config()] * (rng.random() < 0.3)
        self.manifests += [
            device_class(name, own, config=config, extendedResourceName=f"{self.driver}/gpu"),
            device_class(f"{name}-big", own, f"{self.attribute('model')} == 'big'"),
        ]
        for node in self.nodes:
            self.pool(node, node)
        if rng.random() < 0.35:
            self.pool(None, "network", **self.reach(per_device=True))
        self.manifests.append(self.pod())

    def repeats_a_distinct_value(self, claim):
        """Whether a claim's allocation breaks its own `distinctAttribute`."""
        attributes = {
            (slice_["spec"]["pool"]["name"], each["name"]): each.get("attributes")
            for slice_ in self.manifests
            if slice_["kind"] == "ResourceSlice"
            for each in slice_["spec"]["devices"]
        }
        for constraint in claim["spec"]["devices"].get("constraints", ()):
            if "distinctAttribute" in constraint:
                name = constraint["distinctAttribute"].partition("/")[2]
                covered = set(constraint.get("requests", ()))
                values = [
                    repr(attributes[result["pool"], result["device"]][name])
                    for result in claim["status"]["allocation"]["devices"]["results"]
                    if not covered or covered & {result["request"], result["request"].split("/")[0]}
                ]
                if len(set(values)) < len(values):
                    return True
        return False

    def attribute(self, name):
        return attribute(name, self.driver)

    def config(self, **fields):
        parameters = {"level": self.rng.randrange(9)}
        return {"opaque": {"driver": self.driver, "parameters": parameters}, **fields}

    def reach(self, per_device=False):
        rack = {"key": "rack", "operator": "In", "values": [f"{self.name}-{self.rng.randrange(2)}"]}
        last = {"perDeviceNodeSelection": True} if per_device else {"nodeName": self.nodes[-1]}
        on_rack = {"nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": [rack]}]}}
        return self.rng.choice([on_rack, {"allNodes": True}, last])

    def device(self, name, counter_set, placed):
        rng = self.rng
        attributes = {
            "model": rng.choice(["big", "small"]),
            "numa": rng.randrange(3),
            "firmware": {"version": rng.choice(["1.9.0", "1.10.0", "2.0.0-rc.1"])},
        } | ({"link": rng.choice([True, "true", 1])} if rng.random() < 0.8 else {})
        memory = {"value": rng.choice(["8Gi", "16Gi"])}
        fields = self.reach() if placed else {}
        if self.sharing and rng.random() < 0.7:
            fields["allowMultipleAllocations"] = True
            if policy := rng.choice(POLICIES):
                memory["requestPolicy"] = policy
        if self.tainting and rng.random() < 0.4:
            fields["taints"] = rng.sample(TAINTS, rng.randint(1, 2))
        uses = {counter_set: {"cores": rng.randint(1, 3)}} if self.counting else None
        return device(name, attributes, capacity={"memory": memory}, uses=uses, **fields)

    def pool(self, node, pool, **reach):
        rng = self.rng
        placed = "perDeviceNodeSelection" in reach
        # kube-scheduler 1.34 judges a pool by the slices that one node reaches.
        count = 1 if placed else rng.choice([1, 1, 2])
        if not placed and rng.random() < 0.2:
            self.slice(node, pool, "old", reach, generation=1)
        for part in range(count):
            for each in self.slice(node, pool, part, reach, generation=2, of=count):
                if rng.random() < 0.2:
                    self.hold(pool, each)

    def slice(self, node, pool, part, reach, **options):
        rng, placed = self.rng, "perDeviceNodeSelection" in reach
        devices = [
            self.device(f"d{part}-{i}", f"s{part}", placed) for i in range(rng.randint(1, 3))
        ]
        # With consumable capacity on, kube-scheduler 1.34.3 takes a request's nth device for its
        # slice's nth, and crashes if there is none. These roomy devices of no class absorb that.
        where = {"nodeName": self.nodes[0]} if placed else {}
        most = 12 if self.asks_all else 3
        padding = [
            device(f"pad{part}-{i}", capacity={"memory": "1Ti"}, **where) for i in range(most)
        ]
        if self.counting:
            options["counters"] = {f"s{part}": {"cores": rng.randint(2, 6)}}
        options |= {"name": f"{self.name}-{pool}-{part}", "pool": pool, "driver": self.driver}
        self.manifests.append(device_slice(node, padding + devices, **options, **reach))
        return devices

    def hold(self, pool, held):
        result = {}
        if held.get("allowMultipleAllocations"):
            share = str(uuid.UUID(int=self.rng.getrandbits(128)))
            result = {"shareID": share, "consumedCapacity": {"memory": "4Gi"}}
        other = claim(f"{self.name}-holds-{pool}-{held['name']}", ask(of=self.name))
        self.manifests.append(allocated(other, pool, held["name"], driver=self.driver, **result))

    def selector(self):
        memory = f"device.capacity['{self.driver}'].memory"
        return self.rng.choice(
            [
                f"{self.attribute('model')} == 'small'",
                f"{self.attribute('numa')} < 2",
                f"{self.attribute('firmware')}.isGreaterThan(semver('1.9.5'))",
                f"{memory}.compareTo(quantity('10Gi')) >= 0",
                f"device.attributes['{self.driver}'].?link.orValue(false) == true",
                f"!has({attribute('vendor', 'other.example.com')})",
            ]
        )

    def ask(self, first=True, **fields):
        rng = self.rng
        if self.tainting and rng.random() < 0.6:
            fields["tolerations"] = rng.sample(TOLERATIONS, rng.randint(1, 2))
        # kube-scheduler would meet a count with several shares of one device.
        count = rng.choice(
            [1, 1, 1, 1] + [None] * 3 * self.asks_all + [2, 2, 3] * (not self.sharing)
        )
        # With a capacity request, kube-scheduler's `All` can leave a device out.
        if count and rng.random() < (0.7 if self.sharing else 0.1):
            fields["capacity"] = {"memory": rng.choice(["1Gi", "3Gi", "5Gi", "8Gi", "12Gi"])}
        # As a later alternative, kube-scheduler takes only some devices for `All`, or none.
        count = count if first else count or 1
        selectors = [self.selector()] * (rng.random() < 0.35)
        of = self.name + "-big" * (rng.random() < 0.15)
        return ask(*selectors, count=count, of=of, **fields)

    def request(self):
        if self.rng.random() < 0.25:
            return [self.ask(first=not i) for i in range(self.rng.randint(2, 3))]
        return self.ask(adminAccess=True) if self.rng.random() < 0.08 else self.ask()

    def claim(self, name, broken):
        rng = self.rng
        requests = [self.request() for _ in range(rng.choice([1, 1, 2]))]
        if broken:
            # It fails on every device, because kube-scheduler tries them in no fixed order.
            requests[0] = [ask(f"{self.attribute('absent')} == 1", of=self.name), self.ask(False)]
        names = [f"r{i}" for i in range(len(requests))]
        names += [f"r{i}/a1" for i, each in enumerate(requests) if isinstance(each, list)]
        counts = {each.get("count") for each in build.flatten(requests)}
        constraints = []
        if rng.random() < 0.6 and None not in counts and not self.counting:
            # kube-scheduler remembers one distinct value for each request, and no two versions.
            kind = rng.choice(["matchAttribute"] + ["distinctAttribute"] * (counts == {1}))
            on = rng.choice(["numa", "model", "link"] + ["firmware"] * (kind == "matchAttribute"))
            on = f"{self.driver}/{on}"
            constraints.append({kind: on, "requests": rng.sample(names, rng.randint(0, 1))})
        config = [self.config(requests=rng.sample(names, rng.randint(0, 1)))] * (rng.random() < 0.3)
        return claim(name, *requests, constraints=constraints, config=config)

    def pod(self):
        rng = self.rng
        options = {"nodeSelector": {"case": self.name}, "schedulerName": "default-scheduler"}
        if rng.random() < 0.1 and not self.sharing:
            return self.extended(options)
        names = [f"{self.name}-c{i}" for i in range(rng.choice([1, 1, 2]))]
        broken = rng.random() < 0.04
        self.manifests += [self.claim(name, name == names[0] and broken) for name in names]
        return build.pod(self.name, **using(*names), **options)

    def extended(self, options):
        rng, resource = self.rng, f"{self.driver}/gpu"
        if rng.random() < 0.3:
            for amounts in self.manifests[0]["status"].values():
                amounts[resource] = "2"
        containers = [
            build.container(f"c{i}", cpu=rng.randrange(2), resources={resource: rng.choice("112")})
            for i in range(rng.randint(1, 2))
        ]
        return build.pod(self.name, containers=containers, **options)
