"""The first release's metrics, and the JSON of its commands that need a cluster."""

import json
import re

from typer.testing import CliRunner

from gangline.cli import app
from tests.compatibility import surface
from tests.compatibility.surface import recorded


def keeps(old, new):
    """A series may gain labels."""
    (name, *labels, kind), (new_name, *new_labels, new_kind) = (
        re.findall(r"\w+", s) for s in (old, new)
    )
    return (name, kind) == (new_name, new_kind) and set(labels) <= set(new_labels)


def test_metrics_and_json_fields_are_kept(cluster, controllers):
    running = controllers()
    surface.populate(cluster)

    def has_the_metrics():
        served = surface.metrics(running.get("/metrics").body.decode())
        lost = [old for old in recorded("metrics")["run"] if not any(keeps(old, n) for n in served)]
        assert lost == []
        return True

    def has_the_fields():
        arguments = [*line.split(), "-o", "json", "-k", str(cluster.kubeconfig)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert set(recorded("fields")[line]) - surface.fields(json.loads(result.stdout)) == set()
        return True

    cluster.wait_until(has_the_metrics)
    for line in surface.LIVE:  # noqa: B007
        cluster.wait_until(has_the_fields)
