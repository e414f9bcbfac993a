import pytest

from gangline.model.quantity import LARGEST, amount, spell


@pytest.mark.parametrize(
    ("resource", "quantity", "units"),
    [
        ("cpu", "250m", 250),
        ("cpu", 0.1, 100),
        ("cpu", 2, 2000),
        ("cpu", ".5", 500),
        ("cpu", "+1.", 1000),
        ("cpu", "100u", 1),
        ("cpu", "1n", 1),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "129e6", 129_000_000),
        ("memory", "1E3", 1000),
        ("memory", 1e9, 10**9),
        ("memory", "3k", 3000),
        ("memory", "400m", 1),
        ("memory", "1E", LARGEST),
        ("memory", "100Ei", LARGEST),
    ],
)
def test_amount(resource, quantity, units):
    assert amount(resource, quantity) == units


@pytest.mark.parametrize("quantity", ["", "1K", "1GB", "1 Gi", "-1", "1e9999", "nan", "٣", "1_0"])
def test_bad_quantity_is_refused(quantity):
    with pytest.raises(ValueError, match=r"not a quantity|negative"):
        amount("memory", quantity)


@pytest.mark.parametrize(
    ("resource", "quantity"),
    [("cpu", "1500m"), ("cpu", "2"), ("memory", "1536Mi"), ("memory", "0"), ("a/gpu", "1024")],
)
def test_spelling_round_trips(resource, quantity):
    assert spell(resource, amount(resource, quantity)) == quantity
