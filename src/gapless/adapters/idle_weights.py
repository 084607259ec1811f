"""The weights that may affect only the padding. Repeating a packed call shows a change to any other."""

from collections.abc import Iterator

import torch
from torch import nn

from ..kernels.checksum import row_checksums
from ..padded import Attempt
from ..torch_private import own_buffers, own_parameters


class IdleWeights:
    """Checksums of their rows, taken when the call ends."""

    def __init__(self, modules: list[nn.Module], attempt: Attempt) -> None:
        embedded = {id(table) for table, _ in attempt.tables}
        self._parts: list[tuple[torch.Tensor, torch.Tensor | None]] = list(attempt.tables)
        for module in modules:
            self._parts += [(x, None) for x in _partly_read(module, attempt.has_idle_units) if id(x) not in embedded]
        self._checksums = self._present_checksums()

    def have_changed(self) -> bool:
        return not all(map(torch.equal, self._checksums, self._present_checksums()))

    def _present_checksums(self) -> list[torch.Tensor]:
        return [row_checksums(x if rows is None else x.detach()[rows]) for x, rows in self._parts]


def _partly_read(module: nn.Module, has_idle_units: bool) -> Iterator[torch.Tensor]:
    """Such as position tables and experts. Each token meets all of a layer's `weight`, unless a ReLU is in the way."""
    for name, x in (*own_parameters(module).items(), *own_buffers(module).items()):
        if x is None or x.is_meta or not x.is_floating_point():
            continue
        is_table = x.dim() > 1 and (isinstance(module, nn.Embedding) or not name.startswith("weight"))
        if is_table or (has_idle_units and isinstance(x, nn.Parameter) and x.dim() > 0):
            yield x
