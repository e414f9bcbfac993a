import pytest

from gangline.formats.kinds import COMMAND, QUEUE, VOLCANO_GROUP
from tests.controllers.driver import Driver, killed_at_every_step
from tests.support.build import group, queue
from tests.support.jobs import command


def states(driver):
    return {name: each["status"]["state"] for name, each in driver.all(QUEUE).items()}


def order(driver, action, name):
    driver.add(command(action, driver.get(QUEUE, name)))


def test_a_new_queue_opens_under_the_root():
    driver = Driver(queue("root"), queue("a"))
    assert states(driver) == {"root": "Open", "a": "Open"}
    assert [each["spec"].get("parent") for each in driver.all(QUEUE).values()] == [None, "root"]
    driver.assert_settled()


def test_a_queue_is_closing_until_its_last_group_goes():
    driver = Driver(queue("a"), group("g", 1, queue="a"))
    order(driver, "CloseQueue", "a")
    assert states(driver) == {"a": "Closing"}
    driver.remove(VOLCANO_GROUP, "g")
    assert states(driver) == {"a": "Closed"}


def test_a_namespaces_default_queue_is_closing_while_it_has_groups():
    meta = {"name": "default", "annotations": {"scheduling.volcano.sh/queue-name": "a"}}
    driver = Driver(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}, queue("a"), group("g", 1)
    )
    order(driver, "CloseQueue", "a")
    assert states(driver) == {"a": "Closing"}


def test_reopening_reopens_only_what_the_parent_closed_wherever_the_controller_is_killed():
    def story(die_at):
        family = [queue("a", parent="p"), queue("b", parent="p"), queue("c", parent="a")]
        driver = Driver(queue("p"), family, die_at=die_at)
        order(driver, "CloseQueue", "b")
        order(driver, "CloseQueue", "p")
        assert set(states(driver).values()) == {"Closed"}
        order(driver, "OpenQueue", "p")
        return driver

    for driver in killed_at_every_step(story):
        assert states(driver) == {"p": "Open", "a": "Open", "b": "Closed", "c": "Open"}
        driver.assert_settled()


@pytest.mark.parametrize(
    ("action", "name", "message"),
    [
        ("CloseQueue", "root", "the root queue cannot be closed"),
        ("OpenQueue", "child", "its parent p is closed"),
        ("AbortJob", "p", "a queue takes only OpenQueue and CloseQueue"),
    ],
)
def test_a_command_that_cannot_apply_is_dropped_with_a_warning(action, name, message):
    driver = Driver(queue("root"), queue("p"), queue("child", parent="p"))
    order(driver, "CloseQueue", "p")
    before = states(driver)
    order(driver, action, name)
    assert (states(driver), driver.all(COMMAND)) == (before, {})
    assert driver.events == [(action, message)]
