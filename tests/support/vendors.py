"""Nodes as the other vendors' device plugins describe them."""

import json

from tests.support import build
from tests.support.cards import card, node


def _node(name, resources, **options):
    return build.node(name, gpus=0, resources={k: str(n) for k, n in resources.items()}, **options)


def ascend_node(chip, networks, name="n", **annotations):
    word = f"Ascend{chip}"
    infos = [{} if one is None else {"custominfo": {"NetworkID": one}} for one in networks]
    cards = [card(str(i), 65536, count=4, devcore=20, type=word, **x) for i, x in enumerate(infos)]
    key = f"hami.io/node-register-{word}"
    return node(name, cards, resource=f"huawei.com/{word}", key=key, annotations=annotations)


def vastai_node(boards, name="n"):
    infos = [{"DeviceStrategy": "die", "AIC": board} for board in boards]
    cards = [card(str(i), 0, count=1, type="Vastai", custominfo=x) for i, x in enumerate(infos)]
    return node(name, cards, resource="vastaitech.com/va", key="hami.io/node-va-register")


def kunlun_node(name="n"):
    return _node(name, {"kunlunxin.com/xpu": 8})


def xpu_node(cards=8, name="n"):
    listed = [card(f"x{i}", 98304, count=4, type="XPU") for i in range(cards)]
    return node(name, listed, resource="kunlunxin.com/vxpu", key="hami.io/node-register-xpu")


def mthreads_node(cards=2, name="n"):
    each = {"vgpu": 100, "sgpu-memory": 96, "sgpu-core": 16}
    return _node(name, {f"mthreads.com/{key}": n * cards for key, n in each.items()})


def sgpu_node(zones=(0,), name="n"):
    usual = {"totalDevCount": 16, "totalCompute": 100, "totalVRam": 65536, "healthy": True}
    devices = [{"uuid": f"m{i}", "linkZone": zone} | usual for i, zone in enumerate(zones)]
    annotations = {"metax-tech.com/node-gpu-devices": json.dumps(devices)}
    return _node(name, {"metax-tech.com/sgpu": 16 * len(zones)}, annotations=annotations)


def enflame_node(cards=2, name="n"):
    capacity = {
        "devices": [{"index": str(i), "minor": str(4 + i), "capacity": 6} for i in range(cards)],
        "profiles": {"1g.6gb": "0", "3g.20gb": "1", "6g.40gb": "2"},
    }
    annotations = {"enflame.com/gcu-drs-capacity": json.dumps(capacity)}
    return _node(name, {"enflame.com/drs-gcu": 6 * cards}, annotations=annotations)


def neuron_node(instance="inf2.48xlarge", devices=12, name="n"):
    room = {"aws.amazon.com/neuron": devices, "aws.amazon.com/neuroncore": 2 * devices}
    return _node(name, room, labels={"node.kubernetes.io/instance-type": instance})
