"""Manifests of nodes that share their cards, and of pods that ask for shares."""

import json

from tests.support import build

REGISTER = "hami.io/node-nvidia-register"
LINKS = "hami.io/node-nvidia-score"
LOCK = "hami.io/mutex.lock"
ALLOCATED = "hami.io/vgpu-devices-allocated"
MEMORY = "nvidia.com/gpumem"
PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
MLU = "cambricon.com/vmlu"
MLU_MEMORY = "cambricon.com/mlu.smlu.vmemory"
MLU_CORES = "cambricon.com/mlu.smlu.vcore"


def card(id, memory=16384, **fields):
    usual = {"count": 10, "devcore": 100, "type": "NVIDIA A10", "mode": "hami-core", "health": True}
    return {"id": id, "devmem": memory} | usual | fields


def mig_card(id, *names):
    """An A100 of 40 GiB that allows these profiles, or else all."""
    profiles = [
        {
            "name": name,
            "memoryMB": memory,
            "core": cores,
            "sliceCount": int(name[0]),
            "placements": [{"start": start, "size": size} for start in starts],
        }
        for name, memory, cores, size, starts in (
            ("7g.40gb", 40192, 100, 8, [0]),
            ("1g.5gb", 4864, 15, 1, range(7)),
            ("2g.10gb", 9856, 29, 2, [0, 2, 4]),
            ("3g.20gb", 19968, 43, 4, [0, 4]),
        )
        if name in names or not names
    ]
    return card(id, 40960, count=7, type="NVIDIA A100", mode="mig", migProfiles=profiles)


def node(name, cards=1, *, annotations=None, resource=build.GPU, key=REGISTER, **options):
    """`cards` is a list, or a number of cards named name-0, name-1..."""
    if isinstance(cards, int):
        cards = [card(f"{name}-{i}") for i in range(cards)]
    cards = [{"index": i} | one for i, one in enumerate(cards)]
    slots = {resource: str(sum(one["count"] for one in cards))}
    annotations = {key: json.dumps(cards)} | (annotations or {})
    return build.node(name, gpus=0, resources=slots, annotations=annotations, **options)


def mlu_node(name, cards=1, **options):
    room = {MLU: 100 * cards, MLU_CORES: 100 * cards, MLU_MEMORY: 96 * cards}
    return build.node(name, gpus=0, resources={k: str(v) for k, v in room.items()}, **options)


def wanted(gpus=1, memory=None, cores=None, percent=None):
    amounts = {build.GPU: gpus, MEMORY: memory, CORES: cores, PERCENT: percent}
    return {name: str(amount) for name, amount in amounts.items() if amount is not None}


def pod(name, gpus=1, memory=None, cores=None, percent=None, *, holds=None, **options):
    """`holds` is the allocation of a pod that is bound."""
    if holds is not None:
        options["annotations"] = {ALLOCATED: holds} | options.get("annotations", {})
    return build.pod(name, resources=wanted(gpus, memory, cores, percent), **options)


def container(name, *amounts, **fields):
    return build.container(name, resources=wanted(*amounts) if amounts else None, **fields)
