"""The vendors whose hooks add only a line or two."""

from gangline.formats.hami.hooks.base import Edit, Given, Hook
from gangline.formats.hami.stated import Stated
from gangline.model.cards import CardRequest


class Cambricon(Hook):
    def annotations(self, given: Given) -> dict[str, str]:
        first = given.shares[0]
        profile = f"{given.cards[first.card].index}_{first.cores}_{first.memory_mib // 256}"
        return {"CAMBRICON_DSMLU_ASSIGNED": "false", "CAMBRICON_DSMLU_PROFILE": profile}


class Iluvatar(Hook):
    def edit(self, stated: Stated, request: CardRequest) -> Edit:
        limits = {self.vendor.cores: 100 * request.count} if request.count > 1 else {}
        # The device plugin spells it so.
        return Edit(limits, env={"SOL_CONTINER_NAME": stated.container.name})
