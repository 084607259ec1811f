"""Counts the multiplications of each module's own products, as dense code would do them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..adapters.patching import instances
from ..equivariant import TensorProduct, clebsch_gordan
from ..kernels.matmul.plan import Product
from ..kernels.spmm import Pattern
from ..torch_private import (
    CPU_ATTENTION,
    CPU_LSTM,
    TorchDispatchMode,
    as_plain_tensors,
    counted_multiplications,
    overloads_of,
)


class Counts(NamedTuple):
    """By the module's name."""

    all: Counter[str]
    by_weights: Counter[str]  # those in matrix products and convolutions, but not in attention
    by_zero_coefficients: Counter[str]


@contextlib.contextmanager
def watching(model: nn.Module, enter: Callable[[str, Any], None], leave: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `enter(name, module)` and `leave(module, args)` around each call of a module that can have hooks."""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _, name=name: enter(name, m)))
                hooks.enter_context(module.register_forward_hook(lambda m, args, _: leave(m, args), always_call=True))
        yield


def count(model: nn.Module, run: Callable[[], object]) -> Counts:
    """An op counts for the innermost module that is running. A tensor product is counted from its paths."""
    products = {
        *instances(model, "e3nn.o3", "TensorProduct"),
        *(m for m in model.modules() if isinstance(m, TensorProduct)),
    }
    counter, was_fast = _Counter(), torch.backends.mha.get_fastpath_enabled()

    def enter(name: str, module: torch.nn.Module) -> None:
        counter.running.append(None if module in products or None in counter.running else name)
        names[module] = name

    def leave(module: torch.nn.Module, args: Any) -> None:
        counter.running.pop()
        if module in products and args[1:]:
            with as_plain_tensors():
                samples = max(x.shape[:-1].numel() for x in args[:2])
            dense, zeros = _of_one_sample(module)
            counter.counts.all[names[module]] += samples * dense
            counter.counts.by_zero_coefficients[names[module]] += samples * zeros

    names: dict[Any, str] = {}
    torch.backends.mha.set_fastpath_enabled(False)  # it is one op for a whole layer
    try:
        with watching(model, enter, leave), counter:
            run()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    return counter.counts


def _of_one_sample(product: Any) -> tuple[int, int]:
    """With dense coefficients: all the multiplications, and those by a zero."""
    dense = zeros = 0
    for path in product.instructions:
        x, y, out = product.irreps_in1[path.i_in1], product.irreps_in2[path.i_in2], product.irreps_out[path.i_out]
        pairs = x.mul if path.connection_mode.startswith("uu") else x.mul * y.mul
        coefficients = clebsch_gordan(x.ir.l, y.ir.l, out.ir.l)
        dense += pairs * coefficients.numel() + path.has_weight * torch.Size(path.path_shape).numel() * out.ir.dim
        zeros += pairs * int((coefficients == 0).sum())
    return dense, zeros


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.running = Counts(Counter(), Counter(), Counter()), list[str | None]([""])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            result, name = op(*args, **kwargs or {}), self.running[-1]
            if name is not None:
                found, by_weights = _multiplications(overloads_of(op), args, kwargs or {}, result)
                self.counts.all[name] += found
                self.counts.by_weights[name] += found * by_weights
        return result


def _multiplications(op: Any, args: Any, kwargs: Any, result: Any) -> tuple[int, bool]:
    """And whether one side may be a weight."""
    aten, ours = torch.ops.aten, torch.ops.gapless
    if op is ours.attention:
        return int(args[3].diff() @ args[4].diff()) * args[0].size(1) * (args[0].size(2) + args[2].size(2)), False
    if op is CPU_ATTENTION:
        return args[0].shape[:-1].numel() * args[1].size(-2) * (args[0].size(-1) + args[2].size(-1)), False
    if op is ours.ragged_matmul:
        return Product(*args).multiplications() * result.size(1), False
    if op is ours.sparse_product:
        return result.numel() * Pattern.decode(args[3]).columns, True
    if op is ours.window_convolve:
        return result.size(0) * args[-1].numel(), True
    if op is CPU_LSTM:
        return args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel()), False
    return counted_multiplications(op, args, kwargs, result), op in (aten.mm, aten.addmm, aten.convolution)
