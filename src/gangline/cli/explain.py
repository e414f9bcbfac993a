"""`gangline explain`."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
)
from gangline.cli.plan import Now, moment
from gangline.model.errors import InvalidError

if TYPE_CHECKING:
    from gangline.offline.explain.explanation import Explanation

_NAMESPACE = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def explain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAMESPACE/][KIND/]NAME", help="A job, a PodGroup or a pod: jobset/train."
        ),
    ],
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    namespace: Annotated[
        str,
        typer.Option("--namespace", "-n", help="By default your context's; for an admin, any."),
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
    """Say why a job waits and what would make it run, or where it runs.

    The running scheduler answers, and the role view in the job's namespace is enough. With -f, or
    with other settings or another time, the answer is worked out here.
    """
    from gangline.cli import configuration
    from gangline.cli.asking import NoSchedulerError, failing
    from gangline.formats.documents import parse
    from gangline.offline.capture import capture
    from gangline.offline.explain import answer
    from gangline.offline.loading import files
    from gangline.offline.loading.load import load

    with refusing_bad_input(), failing():
        if filename and kubeconfig:
            raise InvalidError("--kubeconfig", "cannot be given with -f; take a snapshot instead")
        if more and not filename:
            raise InvalidError("NAME", "give one name, and files after -f")
        flags = device_config_file, node_scheduler_policy, gpu_scheduler_policy, node_label_selector
        given, unasked = configuration.given(scheduler_conf, *flags), None
        if not (filename or scheduler_conf or scheduler_name or now or any(flags)):
            try:
                return _show(_ask(kubeconfig, name, namespace), time.time(), output)
            except NoSchedulerError as error:
                unasked = error
        if filename:
            documents, taken, carried = files.read_dated([*filename, *(more or ())])
            if not documents:
                raise InvalidError("-f", "the files hold no objects")
            policy, vendors, notes = given.over(carried)
        else:
            carried = configuration.installed(kubeconfig, ask=unasked is None)
            policy, vendors, notes = given.over(carried)
            notes[:0] = [f"{unasked}. So this is worked out from its objects"] if unasked else []
            try:
                captured = capture(kubeconfig, policy.workloads, policy.keys_read.annotations)
            except InvalidError as error:
                raise unasked or error from None  # a tenant was never meant to list everything
            documents, taken, _ = files.unpack(parse(captured, "the cluster"))
        at = moment(now, taken)
        loaded = load(documents, policy, at, vendors)
        result = answer.explain(loaded, name, at, scheduler_name or (), namespace)
    result.notes[:0] = notes + policy.problems()
    return _show(result, at, output)


def _ask(kubeconfig: Path | None, name: str, namespace: str) -> "Explanation":
    from gangline.cli.asking import ask
    from gangline.offline.explain.explanation import Explanation

    # In a/b, a is a namespace or a kind.
    first, *rest = name.split("/")
    places = [first] * bool(rest and not namespace and re.fullmatch(_NAMESPACE, first))
    places += [namespace] * (len(rest) < 2 or not places)
    return ask(kubeconfig, "explain", {"name": name, "namespace": namespace}, Explanation, *places)


def _show(result: "Explanation", now: float, output: Format) -> None:
    from gangline.cli import explain_text

    if output is Format.JSON:
        print_json(result)
    else:
        explain_text.show(result, now)
