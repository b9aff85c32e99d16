"""The exception that a user's mistake raises."""


class UserError(ValueError):
    """Names the cause and the cure. The commands print it without a traceback."""


class Diverged(UserError):
    """Training met a number that is not finite. A sweep goes on to its next run."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
