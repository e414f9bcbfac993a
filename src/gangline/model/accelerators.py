"""Which resources count cards, such as GPUs, and not their memory, cores or network devices."""

import re
from functools import lru_cache

from gangline.model.quantity import base_of

# Whatever these vendors advertise is a card, since admins name resources after the model.
_VENDORS = re.compile(
    r"((nvidia|amd)\.com|(gpu|npu)\.intel\.com|cloud-tpus\.google\.com|habana\.ai|graphcore\.ai)/"
)
_NOT_A_CARD = re.compile(
    r"mem|core|priority|percent|monitor|tiles|rdma|roce|infiniband|mlnx|sriov|hostdev|switch|imex"
    r"|gdr|(?<![a-z])(ib|nic|net|network|vf|sf|bf|cx|efa|dpu|sev)(?![a-z])"
)
# In any other domain, the name must say so.
_CARD = re.compile(
    r"[a-z]*[gntx]pu(\.shared)?|mig-.*|neuron(device)?|gaudi\d?|v?mlu\d*|dcu(num)?|gcu|ascend\w+"
    r"|(preemptible-)?tpu-v\d\w*"
)


@lru_cache(maxsize=1024)
def is_accelerator(resource: str, configured: frozenset[str] = frozenset()) -> bool:
    if resource in configured:
        return True
    domain, _, name = resource.lower().partition("/")
    if base_of(resource) != resource or domain.endswith(".deviceclass") or not name:
        return False
    if domain == "deviceclass" or _CARD.fullmatch(name):
        return True
    return bool(_VENDORS.match(f"{domain}/")) and not _NOT_A_CARD.search(name)
