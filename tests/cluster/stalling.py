"""The real `gangline`, with short timeouts and a decision that spins on demand.

    python stalling.py FOLDER STUCK_SECONDS run ...

While FOLDER/stall exists, a step that has just booked a pod does not return, and FOLDER/stalled
says so. Its Binding is then due as soon as the step ends.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from gangline.cli import main
from gangline.kube import lease
from gangline.model.api import Lane
from gangline.scheduler.core import Core
from gangline.server import probes, run, supervisor

DURATION = 4


def stall_in(folder):
    step, array = Core.step, np.ones(1000)

    def stalling(core, now):
        more = step(core, now)
        while core.tasks.queued(Lane.BIND) and (folder / "stall").exists():
            (folder / "stalled").touch()
            # Python between short NumPy calls is the mix that best keeps other threads out.
            for _ in range(200):
                sum(range(20_000))
                array + array
        return more

    Core.step = stalling


if __name__ == "__main__":
    stall_in(Path(sys.argv.pop(1)))
    supervisor.STUCK_SECONDS = float(sys.argv.pop(1))
    run.Lease = partial(lease.Lease, duration=DURATION, renew_every=0.2, give_up_after=3.5)
    lease.WRITE_TIMEOUT = 1.0
    probes._SCRAPE_SECONDS = 1.0
    main()
