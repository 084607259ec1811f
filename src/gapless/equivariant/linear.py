"""The equivariant linear layer, which mixes the channels of each irrep."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels.operator import cast_as_autocast, require_alike
from .instructions import LAYOUTS, are_shared, output_mask, require_choice
from .irreps import Irrep, Irreps, named


class _Group(NamedTuple):
    """The entries of one irrep, which share a GEMM. `paths` gives the weights between two of them, if any."""

    dim: int
    inputs: list[int]
    outputs: list[int]
    paths: list[list[list[int]]]


class Linear(nn.Module):
    """e3nn's `Linear`, with its order of weights and its results, as one GEMM for each irrep.

    instructions: pairs `(i_in, i_out)` of entries with the same irrep; by default all of them.
    biases: True for all the even scalars of the output, or a flag for each entry.
    """

    def __init__(
        self,
        irreps_in: Any,
        irreps_out: Any,
        *,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        instructions: Iterable[tuple[int, int]] | None = None,
        biases: bool | Sequence[bool] = False,
        path_normalization: str = "element",
        layout: str = "mul_ir",
    ) -> None:
        super().__init__()
        require_choice("layout", layout, LAYOUTS)
        require_choice("path_normalization", path_normalization, ("element", "path"))
        self.irreps_in, self.irreps_out = x, out = tuple(named(irreps_in=irreps_in, irreps_out=irreps_out))
        self.layout, self.shared_weights = layout, are_shared(shared_weights, internal_weights)
        self.internal_weights = self.shared_weights if internal_weights is None else internal_weights
        pairs, biased = _pairs(x, out, instructions), _biased(out, biases)
        self._shapes, self._scales = [(x[i].mul, out[n].mul) for i, n in pairs], []
        for i, n in pairs:
            fan_in = sum(x[j if path_normalization == "element" else i].mul for j, m in pairs if m == n)
            self._scales.append((fan_in or 1) ** -0.5)
        self._groups = _groups(x, out, pairs)
        self._muls, self._dims = ([[getattr(e, name) for e in side] for side in (x, out)] for name in ("mul", "dim"))
        self._bias_sizes = {n: out[n].mul for n in biased}
        self.weight_numel, self.bias_numel = sum(a * b for a, b in self._shapes), sum(self._bias_sizes.values())
        for name, size, make in (("weight", self.weight_numel, torch.randn), ("bias", self.bias_numel, torch.zeros)):
            if self.internal_weights and size:
                self.register_parameter(name, nn.Parameter(make(size)))
            else:
                self.register_buffer(name, torch.empty(0))
        self.register_buffer("output_mask", output_mask(out, {*biased, *(n for i, n in pairs if x[i].mul)}))

    def forward(
        self, features: torch.Tensor, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`(..., irreps_in.dim)` to `(..., irreps_out.dim)`."""
        if features.shape[-1:] != (sum(self._dims[0]),):
            raise ValueError(f"features must have shape (..., {sum(self._dims[0])}), not {tuple(features.shape)}.")
        weight, bias = self._given("weight", weight, self.weight_numel), self._given("bias", bias, self.bias_numel)
        features, weight, bias = cast_as_autocast(features, weight, bias)
        require_alike(
            "a Linear", features=features, **{n: t for n, t in (("weight", weight), ("bias", bias)) if t is not None}
        )
        leading = features.shape[:-1]
        if weight is not None and weight.dim() > 1:
            leading = torch.broadcast_shapes(leading, weight.shape[:-1])
        parts = features.split(self._dims[0], -1) if self._dims[0] else ()
        found = {} if weight is None else self._products(parts, weight)
        outputs = [
            found[n] if n in found else features.new_zeros((*leading, dim)) for n, dim in enumerate(self._dims[1])
        ]
        if bias is not None:
            for n, part in zip(self._bias_sizes, bias.split(list(self._bias_sizes.values()), -1), strict=True):
                outputs[n] = outputs[n] + part
        return torch.cat(outputs, -1) if outputs else features[..., :0]

    def _products(self, parts: Sequence[torch.Tensor], weight: torch.Tensor) -> dict[int, torch.Tensor]:
        flat = weight.split([a * b for a, b in self._shapes], -1)
        matrices = [
            w.unflatten(-1, shape) * scale for w, shape, scale in zip(flat, self._shapes, self._scales, strict=True)
        ]
        (muls_in, muls_out), found, interleaved = self._muls, {}, self.layout == "mul_ir"

        def between(i: int, n: int, numbers: list[int]) -> torch.Tensor:
            if not numbers:
                return weight.new_zeros(*weight.shape[:-1], muls_in[i], muls_out[n])
            return sum((matrices[m] for m in numbers[1:]), matrices[numbers[0]])

        for dim, inputs, outputs, paths in self._groups:
            lines = zip(inputs, paths, strict=True)
            matrix = _joined(
                [_joined([between(i, *p) for p in zip(outputs, line, strict=True)], -1) for i, line in lines], -2
            )
            rows = [
                parts[i].unflatten(-1, (muls_in[i], dim)).mT
                if interleaved
                else parts[i].unflatten(-1, (dim, muls_in[i]))
                for i in inputs
            ]
            mixed = _joined(rows, -1).contiguous() @ matrix
            for n, part in zip(outputs, mixed.split([muls_out[n] for n in outputs], -1), strict=True):
                found[n] = (part.mT if interleaved else part).flatten(-2)
        return found

    def _given(self, name: str, given: torch.Tensor | None, size: int) -> torch.Tensor | None:
        if given is None and size and not self.internal_weights:
            raise ValueError(f"this Linear has no internal weights. Pass a {name} of size {size}.")
        if given is not None and (given.shape[-1:] != (size,) or (self.shared_weights and given.dim() > 1)):
            shape = f"({size},)" if self.shared_weights else f"(..., {size})"
            raise ValueError(f"{name} must have shape {shape}, not {tuple(given.shape)}.")
        return None if not size else getattr(self, name) if given is None else given

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out} | {self.weight_numel} weights"


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _pairs(x: Irreps, out: Irreps, given: Iterable[tuple[int, int]] | None) -> list[tuple[int, int]]:
    allowed = [(i, n) for i, n in itertools.product(range(len(x)), range(len(out))) if x[i].ir == out[n].ir]
    pairs = allowed if given is None else [(i, n) for i, n in given]
    for pair in set(pairs) - set(allowed):
        raise ValueError(f"instruction {pair} must join entries of {x} and of {out} that have the same irrep.")
    return pairs


def _biased(out: Irreps, biases: bool | Sequence[bool] | None) -> list[int]:
    scalars = [n for n, entry in enumerate(out) if entry.ir == Irrep("0e")]
    if biases is None or isinstance(biases, bool):
        return scalars if biases else []
    chosen = [n for n, flag in enumerate(biases) if flag]
    if len(biases) != len(out) or not set(chosen) <= set(scalars):
        raise ValueError(f"biases needs a flag for each entry of {out}, and only those of 0e may be true.")
    return chosen


def _groups(x: Irreps, out: Irreps, pairs: list[tuple[int, int]]) -> list[_Group]:
    groups = []
    for ir in dict.fromkeys(x[i].ir for i, _ in pairs):
        inputs, outputs = (sorted({pair[side] for pair in pairs if x[pair[0]].ir == ir}) for side in (0, 1))
        paths = [[[m for m, pair in enumerate(pairs) if pair == (i, n)] for n in outputs] for i in inputs]
        groups.append(_Group(ir.dim, inputs, outputs, paths))
    return groups
