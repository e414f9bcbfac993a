"""A core that is fed manifests directly, as its watches would feed it."""

import json

from gangline.formats import wire
from gangline.formats.sources import sources
from gangline.model.api import Change
from gangline.model.policy import Policy
from tests.support.build import flatten
from tests.support.scene import START


class Log(list):
    def info(self, event, **fields):
        self.append((event, fields))

    warning = info

    def error(self, event, exc_info):
        raise exc_info


class Fed:
    def __init__(self, core_type, *manifests, now=START):
        self.log, self.now, self._version = Log(), now, 0
        self.core = core_type(sources({"gangline"}), Policy(), self.log)
        self._kinds = {(kind.api_version, kind.name): kind for kind in self.core.kinds}
        self.put(*manifests)
        for kind in self.core.kinds:
            self.core.receive(kind, Change.LIST_FINISHED, b"")

    def put(self, *manifests):
        for manifest in flatten(manifests):
            self._version += 1
            meta = {"uid": manifest["metadata"]["name"], "resourceVersion": str(self._version)}
            meta["creationTimestamp"] = wire.timestamp(self.now)
            body = json.dumps(manifest | {"metadata": meta | manifest["metadata"]}).encode()
            self.core.receive(
                self._kinds[manifest["apiVersion"], manifest["kind"]], Change.PUT, body
            )
        return self

    def run(self, after=0.0):
        self.now += after
        while self.core.step(self.now):
            pass
        return self
