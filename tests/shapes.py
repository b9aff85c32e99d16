"""The type checker that jaxtyping's import hook is given. Other annotations than arrays' are left to mypy."""

from beartype import beartype


def checked(function):
    function.__annotations__ = {
        name: hint for name, hint in function.__annotations__.items() if "jaxtyping" in repr(hint)
    }
    return beartype(function)
