"""Runs many calls of a model side by side, so that all have reached a layer before any goes past it.

Each has a thread, since Python can't pause a call otherwise. Only one runs at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..calls import Batch, tensors_of
from ..torch_private import schema_of
from .products import Product, Watcher, memory_of, plain


class _Cancelled(BaseException):
    """Unwinds a call that is not wanted any more."""


class Walker(Watcher):
    """It stops just before a product's result is first used, since that shows whether it is added to a residual.

    With `replacement`, it then goes on with what the product gives for the tensors that replace its own.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, torch.Tensor],
        batch: Batch,
        replacement: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(weights)
        self._replacement, self._unused = replacement, dict[int | None, tuple[Product, torch.Tensor]]()
        self._turn, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._is_cancelled, self._error = False, list[BaseException]()
        self.at: Product | None = None  # None once the call has ended
        self.result: torch.Tensor
        self.residual: torch.Tensor | None
        self._thread = threading.Thread(target=self._walk, args=(model, batch), daemon=True)
        self._thread.start()

    def advance(self) -> None:
        self._turn.release()
        self._stopped.acquire()
        if self._error:
            raise self._error[0]

    def cancel(self) -> None:
        self._is_cancelled = True
        self._turn.release()
        self._thread.join()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = schema_of(op).name
        is_idle_dropout = name == "aten::dropout" and not args[2]
        if is_idle_dropout:
            return args[0]
        may_copy = name in ("aten::reshape", "aten::contiguous", "aten::to", "aten::flatten")
        if not op.is_view or may_copy:
            for x in tensors_of([args, kwargs]):
                if memory_of(x) in self._unused:
                    is_sum = name in ("aten::add", "aten::add_") and not kwargs
                    self._stop(*self._unused.pop(memory_of(x)), _residual(x, args) if is_sum else None)
        result = op(*args, **(kwargs or {}))
        if (product := self.product(op, args)) and result.numel():
            self._unused[memory_of(result)] = product, plain(result)
        return result

    def _stop(self, product: Product, result: torch.Tensor, residual: torch.Tensor | None) -> None:
        fits = residual is not None and residual.numel() == result.numel() and result.is_contiguous()
        self.at, self.result = product, result
        self.residual = residual.reshape(result.shape) if fits and residual is not None else None
        self._stopped.release()
        self._wait()
        if self._replacement:
            result.copy_(product.op(*map(self._replacement, product.args)))

    def _wait(self) -> None:
        self._turn.acquire()
        if self._is_cancelled:
            raise _Cancelled

    def _walk(self, model: nn.Module, batch: Batch) -> None:
        try:
            self._wait()
            self.run(model, batch)
            with torch.inference_mode():
                for product, result in self._unused.values():
                    self._stop(product, result, None)
        except BaseException as error:
            self._error.append(error)
        self.at = None
        self._stopped.release()


def _residual(x: torch.Tensor, operands: tuple[Any, ...]) -> torch.Tensor | None:
    other = operands[1] if operands[0] is x else operands[0]
    return plain(other) if memory_of(other) and other.shape == x.shape and x.is_contiguous() else None
