"""What a DRA driver would publish for the simulated GPUs."""

from collections.abc import Iterator

from gangline.formats.kinds import DEVICE_CLASS, RESOURCE_SLICE
from gangline.model.api import Json

DRIVER = "gpu.nvidia.com"

_PER_SLICE = 128
_PER_ROOT = 4


def device_class() -> Json:
    selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    spec = {"selectors": [selector], "extendedResourceName": "nvidia.com/gpu"}
    return DEVICE_CLASS.typed(metadata={"name": DRIVER}, spec=spec)


def slices(node: str, gpus: int) -> Iterator[Json]:
    starts = range(0, gpus, _PER_SLICE)
    pool = {"name": node, "generation": 1, "resourceSliceCount": len(starts)}
    for part, start in enumerate(starts):
        devices = [_gpu(node, i) for i in range(start, min(start + _PER_SLICE, gpus))]
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
        yield RESOURCE_SLICE.typed(metadata={"name": f"{node}-{DRIVER}-{part}"}, spec=spec)


def _gpu(node: str, index: int) -> Json:
    attributes = {
        "type": {"string": "gpu"},
        "index": {"int": index},
        "uuid": {"string": f"GPU-{node}-{index}"},
        "productName": {"string": "NVIDIA A100-SXM4-80GB"},
        "resource.kubernetes.io/pcieRoot": {"string": f"pci0000:{index // _PER_ROOT:02x}"},
    }
    capacity = {"memory": {"value": "80Gi"}}
    return {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity}
