"""`gangline snapshot`."""

import sys

from gangline.cli.common import Kubeconfig, refusing_bad_input


def snapshot(kubeconfig: Kubeconfig = None) -> None:
    """Print what the scheduler reads from a cluster, for plan, explain and simulate.

    It holds no Secret, environment variable, command or image.
    """
    from gangline.offline.capture import capture

    with refusing_bad_input():
        sys.stdout.buffer.write(capture(kubeconfig))
