"""What the sandbox raises."""

from gangline.model.api import Reply, Request


class SandboxError(Exception):
    """The sandbox cannot go on. The message is written for the user."""


class RefusedError(SandboxError):
    """The API server did not carry out a request."""

    def __init__(self, request: Request, reply: Reply) -> None:
        super().__init__(f"{request.method} {request.path}: {reply.status} {reply.message}")
        self.status = reply.status
