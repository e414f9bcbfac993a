"""`gangline snapshot`."""

import sys

import typer

from gangline.cli.common import Kubeconfig, SchedulerConf, refusing_bad_input


def snapshot(kubeconfig: Kubeconfig = None, scheduler_conf: SchedulerConf = None) -> None:
    """Print what the scheduler reads from a cluster, and its configuration.

    plan, explain and simulate read it. It holds no Secret, environment variable, command or image.
    """
    from gangline.cli import configuration
    from gangline.offline.capture import capture

    with refusing_bad_input():
        given, installed = configuration.given(scheduler_conf), configuration.installed(kubeconfig)
        policy, _, _ = given.over(installed)  # for the kinds and annotations that it adds
        carried = given.to_carry(installed)
        taken = capture(kubeconfig, policy.workloads, policy.keys_read.annotations, carried)
    for lack in () if scheduler_conf else carried.lacks():
        typer.echo(f"warning: {lack}", err=True)
    sys.stdout.buffer.write(taken)
