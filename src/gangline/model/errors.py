"""The errors that bad input raises."""


class InvalidError(ValueError):
    """A field holds a value that we cannot use. Callers add the file or object."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem


class UnsupportedError(InvalidError):
    """A field asks for something that is well formed, but that we do not do."""
