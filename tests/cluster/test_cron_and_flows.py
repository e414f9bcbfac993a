"""CronJobs and JobFlows on a real API server."""

import time

import yaml

from gangline import manifests
from gangline.controllers.catalog import named
from gangline.formats.kinds import VOLCANO_CRON_JOB, VOLCANO_JOB
from gangline.formats.wire import timestamp
from gangline.sandbox.cluster import ACCOUNT
from tests.cluster.test_job_and_queue_commands import cli  # noqa: F401
from tests.support.build import nodes
from tests.support.jobs import cron_job, job_flow, job_templates, vcjob


def test_a_cron_job_and_a_flow_run_to_their_end(cluster, controllers, cli):  # noqa: F811
    cluster.start_kubelets(default_run_seconds=0.1)
    controllers()
    cluster.create(nodes(1), cron_job("@yearly", successfulJobsHistoryLimit=0))
    missed = {"status": {"lastScheduleTime": timestamp(time.time() - 800 * 86400)}}
    cluster.patch(VOLCANO_CRON_JOB, "nightly", missed, subresource="status")

    templates = yaml.safe_dump_all(job_templates("ab"))
    assert cli("jobtemplate create -f -", input=templates).count("Created JobTemplate") == 2
    assert "cycle" in cli("jobflow create -f -", 2, input=yaml.safe_dump(job_flow({"a": "a"})))
    assert "must be JobFlow" in cli("jobflow create -f -", 2, input=templates)
    flow = yaml.safe_dump(job_flow({"a": "", "b": "a"}, jobRetainPolicy="delete"))
    assert cli("jobflow create -f -", input=flow) == "Created JobFlow: default/flow\n"
    cluster.wait_until(lambda: cli("jobflow get -N flow -o json")["phase"] == "Succeed")
    status = yaml.safe_load(cli("jobflow describe flow"))["status"]
    assert status["completedJobs"] == ["flow-a", "flow-b"]

    def ran():
        return cluster.get(VOLCANO_CRON_JOB, "nightly")["status"].get("lastSuccessfulTime")

    cluster.wait_until(lambda: ran() and not cluster.list(VOLCANO_JOB))
    assert cli("jobflow list -A").split()[4:7] == ["flow", "default", "Succeed"]
    assert cli("jobflow delete flow") == "Deleted JobFlow: default/flow\n"
    assert "there is no JobFlow flow" in cli("jobflow get flow", 1)
    cli("jobtemplate delete -f -", input=templates)
    assert cli("jobtemplate list") == "No resources found\n"


def test_all_controllers_run_with_the_first_releases_role_and_say_what_they_lack(
    cluster, scheduler
):
    role, binding = manifests.controller_rbac(
        named(["mpijob", "job", "podgroup", "queue"]).values(), ACCOUNT[0]
    )
    for rule in role["rules"]:
        if rule["resources"] == ["queues"]:
            rule["verbs"].remove("create")
        elif (rule["apiGroups"], rule["resources"]) == ([VOLCANO_JOB.group], ["jobs"]):
            rule["verbs"].remove("patch")
    cluster.create(role, binding, nodes(1), vcjob(), cron_job())
    running = scheduler("--controllers", "all")
    cluster.wait_bound(2)
    for lack in ("no stored defaults", "no Queue object", "cronjobs.batch.volcano.sh", "jobflows"):
        cluster.wait_until(lambda lack=lack: lack in running.log())
    assert running.log().count("no stored defaults") == 1
