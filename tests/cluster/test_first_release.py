"""The first release's metrics, and the JSON of its commands that need a cluster."""

import json

from typer.testing import CliRunner

from gangline.cli import app
from tests.compatibility import surface
from tests.compatibility.surface import recorded


def test_metrics_and_json_fields_are_kept(cluster, controllers):
    running = controllers()
    surface.populate(cluster)

    def has_the_metrics():
        served = surface.metrics(running.get("/metrics").body.decode())
        assert set(recorded("metrics")["run"]) - served == set()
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
