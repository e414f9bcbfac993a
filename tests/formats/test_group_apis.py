import pytest

from gangline.formats import coscheduling
from gangline.formats.group_apis import GROUP_APIS, api_of
from gangline.model.groups import GroupStatus


@pytest.mark.parametrize("name", ["train", "coscheduling"])
@pytest.mark.parametrize("api", GROUP_APIS, ids=lambda api: api.kind.api_version)
def test_a_key_names_its_api_whatever_the_group_is_called(api, name):
    assert api_of(f"team/{name}{api.suffix}") is api


def test_a_coscheduling_group_runs_again_once_its_failed_pod_is_replaced():
    failed = coscheduling.report(GroupStatus("Unknown", 2, 0, 1), None, pods=3, minimum=3)
    again = coscheduling.report(GroupStatus("Running", 3, 0, 1), failed, pods=4, minimum=3)
    assert (failed.phase, again.phase) == ("Failed", "Running")
