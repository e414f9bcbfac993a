import pytest

from gangline.formats.group_apis import GROUP_APIS, api_of


@pytest.mark.parametrize("name", ["train", "coscheduling"])
@pytest.mark.parametrize("api", GROUP_APIS, ids=lambda api: api.kind.api_version)
def test_a_key_names_its_api_whatever_the_group_is_called(api, name):
    assert api_of(f"team/{name}{api.suffix}") is api
