"""What can be asked. An answer is anything that msgspec encodes, or an InvalidError.

For a tenant, it must name no job, pod or other object of another namespace.
"""

from collections.abc import Callable

from gangline.server.questions.asked import Asked

QUESTIONS: dict[str, Callable[[Asked], object]] = {}
