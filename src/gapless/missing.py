"""A torch that lacks a private name loses the feature that uses it, with a clear message, and not the import."""

import pkgutil
from typing import Any, NoReturn

import torch


def unsupported(feature: str, cause: object) -> RuntimeError:
    return RuntimeError(
        f"gapless can't {feature} with torch {torch.__version__}: {cause}. Upgrade gapless, or install a torch that it "
        "was tested with, as docs/limits.md lists them."
    )


class Missing:
    """Stands for a function, a class or a module that is gone. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("run this call", f"it needs the private {self.__name__}, which is gone")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self()

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """A class may derive from it, and can then have no instance."""
        return (type("Missing", (), {"__new__": self}),)


def private(name: str) -> Any:
    """What a dotted name such as "torch._C._functorch" stands for."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name)


class Names:
    """The names of a private module, each as quick to read as from the module itself."""

    def __init__(self, module: str) -> None:
        vars(self).update(vars(private(module)), __name__=module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}")
