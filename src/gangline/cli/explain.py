"""`gangline explain`."""

from typing import Annotated

import typer

from gangline.cli.common import (
    CardPolicy,
    DeviceConfigFile,
    Format,
    Kubeconfig,
    NodeLabelSelector,
    NodePolicy,
    Output,
    SchedulerConf,
    print_json,
    refusing_bad_input,
    vendors_in,
)
from gangline.cli.plan import Now, moment
from gangline.model.errors import InvalidError


def explain(
    name: Annotated[
        str, typer.Argument(metavar="[NAMESPACE/]NAME", help="A pod, a PodGroup or a job.")
    ],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="By default, the only one that has the name.")
    ] = "",
    kubeconfig: Kubeconfig = None,
    filename: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="PATH...", help="Read these, and no cluster."),
    ] = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(
            help="Those that `run` has. Repeatable.", show_default="gangline, volcano, the job's"
        ),
    ] = None,
    scheduler_conf: SchedulerConf = None,
    device_config_file: DeviceConfigFile = None,
    node_scheduler_policy: NodePolicy = "",
    gpu_scheduler_policy: CardPolicy = "",
    node_label_selector: NodeLabelSelector = "",
    now: Now = None,
    output: Output = Format.TABLE,
) -> None:
    """Show where a job runs, or why it waits and what would make it run."""
    from gangline.cli import explain_text
    from gangline.formats.documents import parse
    from gangline.offline.explain import answer as explain
    from gangline.offline.loading import files
    from gangline.offline.loading.load import load
    from gangline.server import config

    with refusing_bad_input():
        if filename and kubeconfig:
            raise InvalidError("--kubeconfig", "cannot be given with -f; take a snapshot instead")
        if more and not filename:
            raise InvalidError("NAME", "give one name, and files after -f")
        if namespace and "/" in name:
            raise InvalidError("--namespace", "cannot be given with NAMESPACE/NAME")
        name = f"{namespace}/{name}" if namespace else name
        policy, warnings = config.load(scheduler_conf)
        vendors = vendors_in(
            device_config_file, node_scheduler_policy, gpu_scheduler_policy, node_label_selector
        )
        if filename:
            documents, taken = files.read_dated([*filename, *(more or ())])
            if not documents:
                raise InvalidError("-f", "the files hold no objects")
        else:
            from gangline.offline.capture import capture

            captured = capture(kubeconfig, policy.workloads, policy.keys_read.annotations)
            documents, taken = files.unpack(parse(captured, "the cluster"))
        at = moment(now, taken)
        loaded = load(documents, policy, at, vendors)
        result = explain.explain(loaded, name, at, scheduler_name or ())
    result.notes[:0] = warnings + policy.problems()
    if output is Format.JSON:
        print_json(result)
    else:
        explain_text.show(result, at)
