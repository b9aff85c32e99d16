"""The one exception that a user's mistake raises."""


class UserError(ValueError):
    """Names the cause and the cure. The commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
