"""`TensorProduct`, and the convolution that is built on one."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from . import instructions as paths
from .instructions import LAYOUTS, OPERANDS, Instruction, are_shared, output_mask, require_choice
from .irreps import Irreps, named
from .lowering import Description
from .runner import RUNNER, Runner

Weights = torch.Tensor | Sequence[torch.Tensor] | None


class TensorProduct(nn.Module):
    """e3nn's `TensorProduct`, with its arguments, order of weights and results.

    instructions: `(i_in1, i_in2, i_out, mode, has_weight)` for each path, and perhaps a path weight.
    layout: "mul_ir", as in e3nn, where each channel's components are neighbours; or "ir_mul", where each component's
        channels are. It holds for x, y and the output.
    """

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        instructions: Iterable[Any],
        in1_var: Iterable[float] | None = None,
        in2_var: Iterable[float] | None = None,
        out_var: Iterable[float] | None = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        compile_left_right: bool = True,  # these two are e3nn's, and change nothing here
        compile_right: bool = False,
        normalization: str | None = None,  # e3nn's older name for `irrep_normalization`
        *,
        layout: str = "mul_ir",
    ) -> None:
        super().__init__()
        require_choice("layout", layout, LAYOUTS)
        irreps = tuple(named(irreps_in1=irreps_in1, irreps_in2=irreps_in2, irreps_out=irreps_out))
        choices = normalization or irrep_normalization or "component", path_normalization or "element"
        found = paths.normalised(irreps, paths.checked(irreps, instructions), (in1_var, in2_var, out_var), *choices)
        if (count := sum(path.weight_count for path in found)) >= 2**31:
            raise ValueError(f"instructions need {count:,} weights, and the limit is 2^31. Use smaller multiplicities.")
        shared = are_shared(shared_weights, internal_weights)
        internal = shared and any(path.has_weight for path in found) if internal_weights is None else internal_weights
        self._adopt(Runner(Description(irreps, tuple(found), shared, layout), {}), internal)
        if internal and self.weight_numel:
            self.weight = nn.Parameter(torch.randn(self.weight_numel))
        else:
            self.register_buffer("weight", torch.empty(0))
        written = {path.i_out for path in found if path.path_weight and all(path.path_shape)}
        self.register_buffer("output_mask", output_mask(self.irreps_out, written))

    def _adopt(self, runner: Runner, internal: bool) -> None:
        self.add_module(RUNNER, runner)
        self.irreps_in1, self.irreps_in2, self.irreps_out = runner.description.irreps
        self.instructions, self.layout = list(runner.description.instructions), runner.description.layout
        self.shared_weights, self.internal_weights = runner.description.shared_weights, internal
        self.weight_numel = runner.weight_count

    @staticmethod
    def from_e3nn(module: Any, layout: str = "mul_ir") -> TensorProduct:
        """The same product, with the module's own weight parameter, coefficients and `state_dict` keys."""
        require_choice("layout", layout, LAYOUTS)
        made = TensorProduct.__new__(TensorProduct)
        nn.Module.__init__(made)
        made._adopt(runner_from_e3nn(module, layout), module.internal_weights)
        _warn_of_own_forward(module)
        for name, parameter in module.named_parameters(recurse=False):
            made.register_parameter(name, parameter)
        for name, buffer in module.named_buffers(recurse=False):
            made.register_buffer(name, buffer.clone())
        for name, child in module.named_children():
            if name != RUNNER and (buffers := dict(child.named_buffers())):  # for `right`; kept for their keys
                made.add_module(name, Runner(getattr(made, RUNNER).description, copy.deepcopy(buffers)))
        return made.train(module.training)

    def forward(self, x: torch.Tensor, y: torch.Tensor, weight: Weights = None) -> torch.Tensor:
        """`(..., irreps_in1.dim)` and `(..., irreps_in2.dim)` to `(..., irreps_out.dim)`. Leading dims broadcast.

        `weight` is `(weight_numel,)` if shared, else `(..., weight_numel)`; or a list with each path's weights.
        """
        return getattr(self, RUNNER)(x, y, self._weights(weight))

    def right(self, y: torch.Tensor, weight: Weights = None) -> torch.Tensor:
        """The `(..., irreps_in1.dim, irreps_out.dim)` matrix that maps any x to the product."""
        weight, basis = self._weights(weight), torch.eye(self.irreps_in1.dim, dtype=y.dtype, device=y.device)
        return self(basis, y.unsqueeze(-2), weight if self.shared_weights else weight.unsqueeze(-2))

    def weight_view_for_instruction(self, instruction: int, weight: Weights = None) -> torch.Tensor:
        path, weight = self.instructions[instruction], self._weights(weight)
        if not path.has_weight:
            raise ValueError(f"instruction {instruction} has no weights.")
        start = sum(earlier.weight_count for earlier in self.instructions[:instruction])
        return weight.narrow(-1, start, path.weight_count).unflatten(-1, path.path_shape)

    def weight_views(self, weight: Weights = None, yield_instruction: bool = False) -> Iterator[Any]:
        """Each weighted path's part of the weights; with `yield_instruction`, as `(number, instruction, view)`."""
        for n, path in enumerate(self.instructions):
            if path.has_weight:
                view = self.weight_view_for_instruction(n, weight)
                yield (n, path, view) if yield_instruction else view

    def _weights(self, weight: Weights) -> Any:
        if weight is None:
            if self.weight_numel and not self.internal_weights:
                raise ValueError(f"this product has no internal weights. Pass a weight of size {self.weight_numel}.")
            return self.weight
        if isinstance(weight, list | tuple):
            shapes = [path.path_shape for path in self.instructions if path.has_weight]
            if len(weight) != len(shapes) or any(w.shape[-len(s) :] != s for w, s in zip(weight, shapes, strict=True)):
                raise ValueError(f"a list of weights must end in the shapes {shapes}, not {[w.shape for w in weight]}.")
            parts = [w.flatten(-len(shape)) for w, shape in zip(weight, shapes, strict=True)]
            return torch.cat(parts, -1) if parts else self.weight
        if not self.weight_numel and isinstance(weight, torch.Tensor) and weight.numel():
            raise ValueError(f"this product takes no weights, but weight has shape {tuple(weight.shape)}.")
        return weight

    def __repr__(self) -> str:
        x, y, out = (getattr(self, name).simplify() for name in OPERANDS)
        return (
            f"{type(self).__name__}({x} x {y} -> {out} | {len(self.instructions)} paths | {self.weight_numel} weights)"
        )


def _warn_of_own_forward(product: nn.Module) -> None:
    if type(product).forward.__qualname__ != "TensorProduct.forward":
        warnings.warn(
            f"only the paths and weights of this {type(product).__name__} are used, and its own forward may give "
            "another answer. Call it directly; gapless.accelerate speeds up an e3nn product and keeps its forward.",
            stacklevel=3,
        )


def runner_from_e3nn(module: Any, layout: str = "mul_ir") -> Runner:
    if not all(hasattr(module, name) for name in (*OPERANDS, "instructions", RUNNER)):
        raise TypeError(f"from_e3nn needs an e3nn TensorProduct, not a {type(module).__name__}.")
    if unknown := {path.connection_mode for path in module.instructions} - paths.MODES.keys():
        raise ValueError(f"gapless has no kernel for the connection mode {min(unknown)}.")
    irreps = tuple(Irreps(getattr(module, name)) for name in OPERANDS)
    found: list[Instruction] = paths.checked(irreps, (path[:5] for path in module.instructions))
    found = [ours._replace(path_weight=p.path_weight) for ours, p in zip(found, module.instructions, strict=True)]
    buffers = {name: buffer.clone() for name, buffer in getattr(module, RUNNER).named_buffers(remove_duplicate=False)}
    return Runner(Description(irreps, tuple(found), module.shared_weights, layout), buffers)


class Convolution(nn.Module):
    """`out[receivers[e]] += tp(x[senders[e]], y[e], weight[e])` in one kernel, which stores nothing for each edge."""

    def __init__(self, tp: TensorProduct) -> None:
        super().__init__()
        if isinstance(tp, TensorProduct):
            _warn_of_own_forward(tp)
        self.tp = tp if isinstance(tp, TensorProduct) else TensorProduct.from_e3nn(tp)

    def forward(
        self, x: torch.Tensor, y: torch.Tensor, weight: Weights, senders: torch.Tensor, receivers: torch.Tensor
    ) -> torch.Tensor:
        """`x` has a row for each node, as the result does; `y` and per-sample weights have one for each edge."""
        return getattr(self.tp, RUNNER).convolve(x, y, self.tp._weights(weight), senders, receivers)
