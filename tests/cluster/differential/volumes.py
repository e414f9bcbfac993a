"""Features for volumes. No volume controller runs, so each object is given its status."""

from tests.cluster.differential.case import labels_of, name_of
from tests.support import storage

_OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
_REGION = "topology.kubernetes.io/region"
_MODES = ("ReadWriteOnce", "ReadWriteOnce", "ReadWriteMany")


def _namespace(pod):
    return pod["metadata"]["namespace"]


def _mount(pod, **source):
    volumes = pod["spec"].setdefault("volumes", [])
    volumes.append({"name": f"v{len(volumes)}", **source})


def _use(pod, claim):
    _mount(pod, persistentVolumeClaim={"claimName": claim})


def _bound(case, name, namespace, **options):
    made = storage.bound(name, namespace=namespace, prefix=f"{namespace}-", **options)
    case.add(made)
    return made


def _zones(case):
    for node in case.some(case.nodes, 0.85):
        key = case.pick(storage.ZONE, storage.ZONE, storage.ZONE, _OLD_ZONE, _REGION)
        labels_of(node).setdefault(key, case.pick(*"aab"))


def _affinity(case):
    return case.pick({}, {"zone": case.pick(*"ab")}, {"on": name_of(case.pick(*case.nodes))})


def bound_volumes(case):
    _zones(case)
    for probe in case.probes:
        for i in range(case.pick(1, 1, 2)):
            name, key = f"{name_of(probe)}-bound-{i}", case.pick(storage.ZONE, _OLD_ZONE, _REGION)
            labels = case.pick({}, {key: case.pick("a", "b", "a__b")})
            _, claim = _bound(case, name, _namespace(probe), labels=labels, **_affinity(case))
            if case.chance(0.3):
                _own(case, probe, claim)
            else:
                _use(probe, name)


def _own(case, probe, claim):
    """Make it the claim of an ephemeral volume, though now and then of another pod's."""
    _mount(probe, ephemeral=storage.ephemeral("", "")["ephemeral"])
    owner = probe if case.chance(0.8) else case.residents[0]
    reference = {"apiVersion": "v1", "kind": "Pod", "name": name_of(owner), "controller": True}
    claim["metadata"] |= {
        "name": f"{name_of(probe)}-{probe['spec']['volumes'][-1]['name']}",
        "ownerReferences": [reference | {"uid": case.uid(owner)}],
    }


def unready_claims(case):
    case.add(storage.storage_class(case.named("now"), driver=storage.DRIVER, waits=False))
    for probe in case.probes:
        name, namespace = f"{name_of(probe)}-unready", _namespace(probe)
        _use(probe, name)
        fault = case.pick(
            "", "", "", "missing", "lost", "terminating", "volume", "now", "classless"
        )
        if fault in ("now", "classless"):
            case.add(storage.claim(name, case.named(fault), namespace=namespace))
        elif fault != "missing":
            volume, claim = _bound(case, name, namespace)
            if fault == "lost":
                claim["status"]["phase"] = "Lost"
            elif fault == "terminating":
                claim["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
            elif fault == "volume":
                case.others.remove(volume)


def static_volumes(case):
    _zones(case)
    name = case.named("local")
    case.add(storage.storage_class(name))
    # Among volumes or claims of one size, kube-scheduler's pick is a matter of chance.
    for i, size in enumerate(case.random.sample(range(4, 24), case.pick(4, 8, 12))):
        options = _affinity(case) or {"on": name_of(case.pick(*case.nodes))}
        options |= {"size": size, "labels": {"disk": case.pick("ssd", "hdd")}}
        options |= case.pick(*[{}] * 6, {"volumeMode": "Block"}, {"phase": "Released"})
        volume = storage.volume(case.named(f"free-{i}"), name, **options)
        volume["spec"]["accessModes"] += case.pick([], ["ReadWriteMany"])
        case.add(volume)
    for probe in case.probes:
        for i in range(case.pick(1, 1, 2, 3)):
            claim, namespace = f"{name_of(probe)}-static-{i}", _namespace(probe)
            selector = {"selector": {"matchLabels": {"disk": "ssd"}}}
            options = case.pick(*[{}] * 4, selector, {"volumeMode": "Block"})
            size, mode = case.pick(1, 6, 11) + i, case.pick(*_MODES)
            case.add(
                storage.claim(claim, name, size=size, mode=mode, namespace=namespace, **options)
            )
            _use(probe, claim)
            if not options and case.chance(0.15):
                options = {"claimRef": {"namespace": namespace, "name": claim}} | _affinity(case)
                case.add(storage.volume(f"{namespace}-{claim}", name, mode=mode, **options))


def provisioning(case):
    _zones(case)
    name, namespace = case.named("fast"), name_of(case.namespaces[0])
    case.add(storage.storage_class(name, driver=name, zones=case.pick((), (), "a", "ab")))
    if case.chance(0.7):
        case.add(storage.metered_driver(name))
    places = [{storage.HOST: name_of(node)} for node in case.nodes] + [{storage.ZONE: "a"}, {}]
    for i, place in enumerate(case.some(places)):
        largest = case.pick({}, {}, {"maximumVolumeSize": case.pick("5Gi", "30Gi")})
        size = case.pick(0, 5, 10, 20)
        case.add(storage.capacity(f"pool-{i}", name, size, place, namespace=namespace, **largest))
    if case.chance(0.4):
        case.add(storage.volume(case.named("spare"), name, **_affinity(case)))
    for probe in case.probes:
        for i in range(case.pick(1, 1, 2)):
            claim, size = f"{name_of(probe)}-new-{i}", case.pick(4, 10, 19) + i
            node = {storage.SELECTED_NODE: name_of(case.pick(*case.nodes))}
            options = {"annotations": case.pick({}, {}, {}, node), "mode": case.pick(*_MODES)}
            case.add(storage.claim(claim, name, size=size, namespace=_namespace(probe), **options))
            _use(probe, claim)


def attach_limits(case):
    driver = case.named("limited")
    case.add(storage.storage_class(driver, driver=driver))
    for node in case.some(case.nodes, 0.9):
        case.add(storage.csi_node(name_of(node), case.pick(None, 0, 1, 2, 2, 3), driver=driver))
    for namespace in map(name_of, case.namespaces):
        for i in range(4):
            volume, _ = _bound(case, f"disk-{i}", namespace, driver=driver)
            if i == 0:  # two claims for one disk
                volume["spec"]["csi"]["volumeHandle"] = "shared"
        case.add(storage.claim("disk-4", driver, namespace=namespace))
        volume, _ = _bound(case, "disk-5", namespace, driver=driver)
        for node in case.some(case.nodes, 0.2):
            case.add(storage.attachment(name_of(volume), name_of(node), driver=driver))
    for pod in case.pods:
        for i in case.some(range(6), 0.3):
            _use(pod, f"disk-{i}")


def volume_conflicts(case):
    for namespace in map(name_of, case.namespaces):
        _bound(case, "single", namespace, mode="ReadWriteOncePod")
    for pod in case.pods:
        if case.chance(0.2):
            _use(pod, "single")
        monitors = case.pick(["m1"], ["m2"], ["m1", "m2"])
        disks = {
            "gcePersistentDisk": {"pdName": "d"},
            "awsElasticBlockStore": {"volumeID": "vol-1"},
            "iscsi": {"iqn": "iqn.2001-04.com.example:d", "targetPortal": "portal", "lun": 0},
            "rbd": {"monitors": monitors, "image": "d", "pool": case.pick("rbd", "rbd", "other")},
        }
        for kind in case.some(disks, 0.4):
            _mount(pod, **{kind: disks[kind] | {"readOnly": case.chance(0.6)}})
