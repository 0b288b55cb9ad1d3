"""Compatibility with the unified `lightning.pytorch` package, whose classes differ from `pytorch_lightning`'s."""

import sys
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Self, cast


def get_unified_class(dotted_name: str) -> type | None:
    """Return the class `dotted_name` of `lightning.pytorch`, or None if the user has not imported that package."""
    package = sys.modules.get("lightning.pytorch")
    return None if package is None else attrgetter(dotted_name)(package)


class UnifiedTrainerMixin:
    """A mixin whose instances also inherit from the matching class of `lightning.pytorch`, if that is imported.

    That package's Trainer then accepts the instance, and moving the instance updates the `device` of any submodule
    that is built on that package.
    """

    unified_base_name: ClassVar[str]
    """The dotted name of the base class within `lightning.pytorch`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        base = get_unified_class(cls.unified_base_name)
        return super().__new__(
            cls if base is None or issubclass(cls, base) else _create_subclass(cast(type, cls), base)
        )


@cache
def _create_subclass(original_class: Any, unified_base: type) -> Any:
    """Return a subclass of both arguments that has the name and module of `original_class`."""

    def reduce_instance(self: object, protocol: int) -> tuple[Any, ...]:
        """Pickle the instance as `original_class`, which a spawned process can import by name."""
        return original_class.__new__, (original_class,), object.__reduce_ex__(self, protocol)[2]

    namespace = {
        # `lightning.pytorch` would mistake this inherited hook for an override, and reject it.
        "configure_sharded_model": None,
        "__reduce_ex__": reduce_instance,
        "__module__": original_class.__module__,
    }
    return type(original_class.__name__, (original_class, unified_base), namespace)
