"""The config of a converted layer of experts.

A model's layers share one config, and some may be skipped. So a converted layer names our implementation in a view of
that config, and outside FP8 it runs the one that the config itself names.
"""

from typing import Any

NAME = "quantlib"


class ConfigView:
    _experts_implementation = NAME

    def __init__(self, config: Any) -> None:
        self.__dict__["viewed"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # `copy` and `pickle` look into an empty instance.
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)
