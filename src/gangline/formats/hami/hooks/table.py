"""The hooks, by the names that vendors' rows give them."""

from gangline.formats.hami.hooks import (
    ascend,
    enflame,
    kunlun,
    metax,
    mthreads,
    neuron,
    nvidia,
    small,
)
from gangline.formats.hami.hooks.base import Hook
from gangline.formats.hami.protocol import Vendor

_HOOKS: dict[str, type[Hook]] = {
    "": Hook,
    "nvidia": nvidia.Nvidia,
    "volcano": nvidia.Volcano,
    "ascend": ascend.Ascend,
    "cambricon": small.Cambricon,
    "iluvatar": small.Iluvatar,
    "enflame": enflame.Enflame,
    "kunlun": kunlun.Whole,
    "kunlun-shared": kunlun.Shared,
    "metax": metax.Metax,
    "mthreads": mthreads.Mthreads,
    "neuron": neuron.Neuron,
}


def hook_for(vendor: Vendor) -> Hook:
    return _HOOKS[vendor.hook](vendor)
