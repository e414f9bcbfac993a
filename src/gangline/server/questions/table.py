"""What can be asked. An answer is anything that msgspec encodes, or an InvalidError.

For a tenant, it must name no job, pod or other object of another namespace.
"""

from collections.abc import Callable

from gangline.formats.carried import Configuration
from gangline.formats.questions import UnansweredError
from gangline.server.questions import explain, history, lists
from gangline.server.questions.asked import Asked


def _configuration(asked: Asked) -> Configuration:
    if asked.tenant:
        raise UnansweredError("the configuration is for those who may view every namespace")
    return asked.setup.configuration()


QUESTIONS: dict[str, Callable[[Asked], object]] = {
    "explain": explain.explain,
    "jobs": lists.jobs,
    "queues": lists.queues,
    "nodes": lists.nodes,
    "history": history.history,
    "usage": history.usage,
    "configuration": _configuration,
}
