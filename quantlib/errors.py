"""The library's own error, and a check that every layer of it shares."""


class UnsupportedError(RuntimeError):
    """The error for a request that is well formed, but that quantlib cannot compute on this model or device.

    The message gives the reason and the way around it. It is a `RuntimeError`. Malformed arguments raise `TypeError` or
    `ValueError` instead.
    """


def check_switch(caller: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass True or False.")
