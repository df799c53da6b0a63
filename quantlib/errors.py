"""The library's own exception."""


class UnsupportedError(RuntimeError):
    """The request is well formed, but no verified code computes it. Nothing was launched."""
