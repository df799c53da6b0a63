"""The library's own error, and a check that every layer of it shares."""


class UnsupportedError(RuntimeError):
    """The request is well formed, but no verified code computes it. Nothing was launched."""


def check_switch(caller: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass True or False.")
