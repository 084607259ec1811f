"""Loads the support for `torch.compile` only when the compiler meets a batch or a size, since that takes a second."""

import importlib
import sys
from typing import Any

import torch

from ..missing import unsupported
from ..torch_private import CAN_MARK_FRAMES, is_compiler_asking, run_by_the_compiler, trace_again

_SUPPORT = f"{__package__}.compiled"


@run_by_the_compiler
def load_support() -> None:
    if not CAN_MARK_FRAMES:
        raise unsupported("compile ragged batches", "its compiler can't be told to skip a function")
    try:
        importlib.import_module(_SUPPORT)
    except (ImportError, AttributeError) as error:
        raise unsupported("compile ragged batches", error) from error


def is_seen_by_the_compiler() -> bool:
    """Whether it is inspecting the caller. If it has no support for that yet, it gets it and starts again."""
    if not is_compiler_asking():
        return False
    if _SUPPORT not in sys.modules:
        load_support()
        trace_again()
    return True


class WatchesForTheCompiler:
    """Stands for `__torch_dispatch__`, the first thing that the compiler reads of an unknown tensor subclass."""

    def __get__(self, instance: object, owner: type) -> Any:
        is_seen_by_the_compiler()
        return torch.Tensor.__torch_dispatch__
