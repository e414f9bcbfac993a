"""The one error that bad input raises."""


class InvalidError(ValueError):
    """A field holds a value that we cannot use. Callers add the file or object."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem
