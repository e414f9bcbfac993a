"""`gangline snapshot`."""

import sys

from gangline.cli.common import Kubeconfig, SchedulerConf, refusing_bad_input


def snapshot(kubeconfig: Kubeconfig = None, scheduler_conf: SchedulerConf = None) -> None:
    """Print what the scheduler reads from a cluster, for plan, explain and simulate.

    It holds no Secret, environment variable, command or image.
    """
    from gangline.offline.capture import capture
    from gangline.server import config

    with refusing_bad_input():
        policy, _ = config.load(scheduler_conf)  # for the kinds and annotations that it adds
        sys.stdout.buffer.write(capture(kubeconfig, policy.workloads, policy.keys_read.annotations))
