"""`gangline plan`."""

import time
from datetime import datetime
from typing import Annotated

import typer

from gangline.cli.common import (
    CardPolicy,
    DeviceConfigFile,
    Format,
    NodeLabelSelector,
    NodePolicy,
    Output,
    SchedulerConf,
    print_json,
    refusing_bad_input,
)
from gangline.model.errors import InvalidError

Now = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Decide as at this time, such as 2026-01-05T10:00:00Z."),
]


def plan(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files or folders; - is standard input.")
    ],
    scheduler_conf: SchedulerConf = None,
    device_config_file: DeviceConfigFile = None,
    node_scheduler_policy: NodePolicy = "",
    gpu_scheduler_policy: CardPolicy = "",
    node_label_selector: NodeLabelSelector = "",
    now: Now = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what the scheduler would do with some manifests or a dump. Needs no cluster."""
    from gangline.cli import configuration, plan_table
    from gangline.offline import plan
    from gangline.offline.loading import files

    with refusing_bad_input():
        flags = device_config_file, node_scheduler_policy, gpu_scheduler_policy, node_label_selector
        given = configuration.given(scheduler_conf, *flags)
        documents, taken, carried = files.read_dated(paths)
        policy, vendors, warnings = given.over(carried)
        result = plan.make(documents, policy, moment(now, taken), vendors)
    result.notes[:0] = warnings + policy.problems()
    if output is Format.JSON:
        print_json(result)
    else:
        plan_table.show(result)


def moment(text: str | None, snapshot_time: float | None) -> float:
    from gangline.formats import wire

    if text is None:
        return time.time() if snapshot_time is None else snapshot_time
    try:
        return wire.seconds(datetime.fromisoformat(text))
    except (ValueError, OverflowError):
        raise InvalidError("--now", f"{text!r} is not a time like 2026-01-05T10:00:00Z") from None
