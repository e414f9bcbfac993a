"""The ceiling: a client that only posts Bindings, which someone else has worked out."""

import json
import signal
import sys
from pathlib import Path

import uvloop

from gangline.formats.kinds import POD
from gangline.model import api
from gangline.sandbox import bulk


def main(kubeconfig, placements):
    bindings = [
        api.post(
            POD.path(namespace, name, "binding"),
            {"metadata": {"name": name}, "target": {"name": node}},
        )
        for namespace, name, node in json.loads(placements.read_bytes())
    ]
    uvloop.run(bulk.send_all(kubeconfig, bindings))
    # Like a scheduler, it stays until its CPU and memory have been read.
    signal.pause()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
