"""What is wrong with a request, for every kind of model."""

from conf.errors import InputError


class RequestError(InputError):
    """`location` is the way to the faulty field."""

    def __init__(self, location: tuple[str, ...], problem: str) -> None:
        super().__init__(location, problem)
        self.location, self.problem = location, problem

    def __str__(self) -> str:
        return f"{'.'.join(self.location)} {self.problem}"


class TooLongError(RequestError):
    """Input is never cut: a server refuses it, and training leaves the row out and says so."""
