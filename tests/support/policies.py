"""Policies in Python for tests, with no package to install."""

from types import SimpleNamespace

from gangline.model.custom import CustomPolicy
from gangline.model.policy import Policy
from gangline.server.policies import Guard


def custom(name="site", weight=1, ignorable=False, report=lambda *_, **__: None, **attributes):
    named = CustomPolicy(name=name, weight=weight, ignorable=ignorable)
    code = Guard(named, SimpleNamespace(**attributes), report)
    return CustomPolicy(name=name, weight=weight, ignorable=ignorable, code=code)


def with_policy(**attributes):
    return Policy(custom=(custom(**attributes),))
