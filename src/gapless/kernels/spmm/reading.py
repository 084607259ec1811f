"""Sparse products with a dense weight that stays the truth.

Writes through `.data` or NumPy are not counted, so a copy of the nonzeros could go stale unseen. They are read afresh
in each call, and only where the sparse product wins by more than that pass costs.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F

from ...torch_private import PLAIN, is_observed, is_transformed
from ..batched_gradients import takes_batched_gradients
from ..devices import backend, has_kernels, on_gpu
from ..linear import linear
from ..operator import FLOATS, cast_as_autocast, per_token
from . import compact, inference_form, inference_route, mask_of, operators, sparse_linear
from .cost import LEAST_SPARSITY, prefers_dense
from .pattern import Pattern

_STILL_FITS = 0.9  # a pattern is kept while this share of it is nonzero


class Reader:
    """Remembers where a weight's nonzeros were. `transposed` says that it is stored as `(inputs, outputs)`."""

    def __init__(self, stored: torch.Tensor, transposed: bool) -> None:
        self._pattern, self.transposed = Pattern.of(stored.detach().flatten(1)), transposed

    def nonzeros(
        self, weight: torch.Tensor, mask: torch.Tensor | None, tokens: int, groups: int = 1
    ) -> tuple[torch.Tensor, Pattern] | None:
        """Those of the `(outputs, inputs)` matrix; None if the product is to run dense.

        They carry a gradient only with a `mask`, outside of which the weight must need none.
        """
        if type(weight) not in PLAIN or weight.dtype not in FLOATS or not weight.is_contiguous() or weight.is_neg():
            return None
        if not has_kernels(weight) or is_transformed() or is_observed() or weight.dim() < 2:
            return None
        if (len(weight), weight.shape[1:].numel()) != self._pattern.shape or not weight.numel():
            return None
        if on_gpu(weight):
            found = None if mask is None else self._read_on_gpu(weight, mask)
        elif self._is_slower(self._pattern, tokens, weight, groups):
            found = None
        elif mask is not None and weight.requires_grad and torch.is_grad_enabled():
            found = self._read_for_training(weight, mask)
        else:
            found = self._read(weight)
        if found is None or (not on_gpu(weight) and self._is_slower(found[1], tokens, weight, groups)):
            return None
        if not self.transposed:
            return found
        pattern, order = found[1].transposed()
        return found[0].index_select(0, order.to(weight.device)), pattern

    def remember(
        self, key: Hashable, x: torch.Tensor, values: torch.Tensor, pattern: Pattern, bias: torch.Tensor | None
    ) -> None:
        """Notes that calls of this form run sparse, so that the next ones skip the checks and choices."""
        if (route := inference_route(x, values, pattern, bias, None)) is not None:
            pattern.remember(("read", key), lambda: route)

    def repeat(
        self, key: Hashable, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The result of a call of a remembered form, unless the nonzeros have moved."""
        pattern = self._pattern
        route = pattern.recall(("read", key))
        if route is None:
            return None
        values, nonzeros, missed = backend(__package__, weight).read(weight, pattern)
        return None if missed or nonzeros < _STILL_FITS * pattern.count else route(x, values, bias)

    def _is_slower(self, stored: Pattern, tokens: int, weight: torch.Tensor, groups: int) -> bool:
        """Under autocast, the dense product reads the whole weight too, to cast it."""
        pattern = stored.transposed()[0] if self.transposed else stored
        dtype = cast_as_autocast(weight[:0])[0].dtype if torch.is_autocast_enabled("cpu") else weight.dtype
        key = (tokens, dtype, True, groups)
        return pattern.remember(key, lambda: prefers_dense(pattern, *key))

    def _read(self, weight: torch.Tensor) -> tuple[torch.Tensor, Pattern] | None:
        pattern, cpu = self._pattern, backend(__package__, weight)
        values, nonzeros, missed = cpu.read(weight, pattern)
        if nonzeros > (1 - LEAST_SPARSITY) * weight.numel():
            return None
        if missed or nonzeros < _STILL_FITS * pattern.count:
            pattern = self._pattern = Pattern.of(weight.detach().flatten(1))
            values = cpu.read(weight, pattern)[0]
        return values, pattern

    def _read_for_training(self, weight: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, Pattern] | None:
        """The pattern must be the mask's: a weight inside it learns even if it is zero now."""
        if mask.dtype not in FLOATS or not mask.is_contiguous():
            mask = mask.to(weight.dtype).contiguous()
        if mask.shape != weight.shape or (found := self._read(mask)) is None:
            return None
        missed = backend(__package__, weight).read(weight, found[1])[2]
        return None if missed else (compact(weight.view(-1), found[1]), found[1])

    def _read_on_gpu(self, weight: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, Pattern] | None:
        pattern = self._pattern
        if mask.shape != weight.shape:
            return None
        if not torch.equal(mask.flatten() != 0, mask_of(pattern, mask.device, keep=True)):
            pattern = self._pattern = Pattern.of(mask.flatten(1))
        values = compact(weight.view(-1), pattern)
        return (values, pattern) if values.count_nonzero() == weight.count_nonzero() else None


@per_token
def pruned_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, mask: torch.Tensor | None, reader: Reader
) -> torch.Tensor:
    """`F.linear`, with a weight that is as the reader's is stored."""
    key = inference_form(x, weight, bias)
    if key and (result := reader.repeat(key, x, weight, bias)) is not None:
        return result
    matrix = weight.T if reader.transposed else weight
    if x.is_nested and x.layout == torch.strided and x.dim() == 3:  # as torch's encoder makes of a padded batch
        items = x.unbind()
        result = pruned_linear(torch.cat(items), weight, bias, mask, reader)
        return torch.nested.as_nested_tensor(list(result.split([len(item) for item in items])))
    fits = (
        not x.is_nested and x.layout == torch.strided and x.shape[-1:] == matrix.shape[1:] and x.device == weight.device
    )
    fits = fits and (x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type))
    found = reader.nonzeros(weight, mask, math.prod(x.shape[:-1])) if fits else None
    if found is None:
        return linear(x, matrix, bias) if fits else F.linear(x, matrix, bias)
    if mask is None and weight.requires_grad and torch.is_grad_enabled():
        return _DenseGradient.apply(*cast_as_autocast(x, matrix, bias, found[0]), found[1])
    if key and not reader.transposed:
        reader.remember(key, x, *found, bias)
    return sparse_linear(x, *found, bias, None)


class _DenseGradient(torch.autograd.Function):
    """Zeros that no mask holds get their gradient, as in the stock layer. The other two products are sparse."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        values: torch.Tensor,
        pattern: Pattern,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, matrix, values)
        ctx.pattern = pattern
        return sparse_linear(x, values, pattern, bias, None)

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, matrix, values), grads = ctx.saved_tensors, list[torch.Tensor | None]([None] * 5)
        rows = grad.reshape(-1, len(matrix))
        if ctx.needs_input_grad[0] and torch.is_grad_enabled():  # a second derivative reaches the zeros too
            grads[0] = grad @ matrix
        elif ctx.needs_input_grad[0]:
            grads[0] = operators.product(grad, values, None, ctx.pattern.code, [], list(x.shape), True, False, None)
        if ctx.needs_input_grad[1]:
            grads[1] = rows.T @ x.reshape(-1, x.size(-1))
        if ctx.needs_input_grad[2]:
            grads[2] = rows.sum(0)
        return tuple(grads)
