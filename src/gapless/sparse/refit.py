"""Prunes layer after layer, and fits each so that the pruned model's inputs give the dense model's outputs.

So a layer repairs the errors of those before it. One that is added to a residual also takes on the residual's error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..calls import Batch
from .lockstep import Walker
from .masks import Structure
from .products import Product, memory_of
from .sites import Site

MOST_BATCHES = 128
_DAMPING = 0.01  # pulls towards the old weights, where each input has a norm of 1
_STEPS, _CHOOSING_STEPS = 20, 14


class Wish(NamedTuple):
    site: Site  # with a plain, contiguous parameter
    sparsity: float
    structure: Structure
    allowed: torch.Tensor  # the weights that may stay


class Moments:
    """Sums over the positions, of inputs and of targets. For precision, they are about the first batch's means."""

    def __init__(self, is_centred: bool) -> None:
        self._is_centred, self.count = is_centred, 0

    def add(self, x: torch.Tensor, y: torch.Tensor) -> None:
        """Both are `(groups, positions, columns)`."""
        if not x.size(1):
            return
        if not self.count:
            self._origins = [each.mean(1, keepdim=True) * self._is_centred for each in (x, y)]
            self._sums = [torch.zeros_like(origin) for origin in self._origins]
            self._xx, self._yx = (x.new_zeros(len(x), each.size(2), x.size(2)) for each in (x, y))
        x, y = x - self._origins[0], y - self._origins[1]
        self._sums = [total + each.sum(1, keepdim=True) for total, each in zip(self._sums, (x, y), strict=True)]
        self._xx.baddbmm_(x.mT, x)
        self._yx.baddbmm_(y.mT, x)
        self.count += x.size(1)

    def totals(self) -> tuple[torch.Tensor, ...]:
        """`XᵀX` and `YᵀX`, and the means of `X` and of `Y` that they leave out."""
        x, y = (total * self._is_centred / self.count for total in self._sums)
        xx, yx = self._xx - self.count * x.mT @ x, self._yx - self.count * y.mT @ x
        return xx, yx, x + self._origins[0], y + self._origins[1]


def fitted(old: torch.Tensor, xx: torch.Tensor, yx: torch.Tensor, wish: Wish) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(groups, rows, columns)` weights and their mask, by ADMM. The sparsity rises along a cubic curve."""
    squares = xx.diagonal(dim1=1, dim2=2)
    norms = (squares + 1e-6 * squares.mean() + 1e-20).clamp(min=1e-20).sqrt()[:, None]
    eye, weights = torch.eye(xx.size(1), device=xx.device), old * norms
    gram, goal = xx / norms / norms.mT + _DAMPING * eye, yx / norms + _DAMPING * weights
    keep = allowed = wish.allowed.view_as(old)
    if not wish.sparsity and allowed.all():
        return torch.linalg.solve(gram, goal, left=False) / norms, keep
    inverse, dual = torch.cholesky_inverse(torch.linalg.cholesky(gram + eye)), torch.zeros_like(weights)
    for step in range(1, _STEPS + 1):
        both = weights + dual
        if step <= _CHOOSING_STEPS:
            sparsity = wish.sparsity * (1 - (1 - step / _CHOOSING_STEPS) ** 3)
            keep = wish.structure.masks([(both * allowed).flatten(0, 1)], sparsity)[0].view_as(old) & allowed
        pruned = both * keep
        dual = both - pruned
        weights = (goal + pruned - dual) @ inverse
    return (weights + dual) * keep / norms, keep


class Refit:
    """`new` has the fitted parameters by name.

    A layer that is called several times is fitted on its first call. The model stays as it is.
    """

    def __init__(self, model: nn.Module, wishes: Mapping[str, Wish], batches: list[Batch], tick: Callable[[], None]):
        """`tick` is called after each layer."""
        self._wishes, self._parameters = wishes, {memory_of(x): (name, x) for name, x in model.named_parameters()}
        self.new: dict[str, torch.Tensor] = {}
        self._masks: dict[str, list[tuple[slice, torch.Tensor]]] = {}
        self._done: set[tuple[str, range]] = set()
        weights, walkers = {name: wish.site.parameters()[0] for name, wish in wishes.items()}, list[Walker]()
        try:
            for batch in batches:
                for replacement in (None, self._replacement):
                    walkers.append(Walker(model, weights, batch, replacement))
                    walkers[-1].advance()
            while waiting := [walker for walker in walkers if walker.at]:
                key = min(map(_key, waiting), key=lambda key: (key not in self._done, list(wishes).index(key[0])))
                if key not in self._done:
                    pairs = zip(walkers[::2], walkers[1::2], strict=True)
                    self._fit([pair for pair in pairs if pair[1].at and _key(pair[1]) == key])
                    self._done.add(key)
                    tick()
                for walker in waiting:
                    if _key(walker) == key:
                        walker.advance()
        finally:
            for walker in walkers:
                walker.cancel()

    def _replacement(self, x: Any) -> Any:
        """The same view of the new parameter."""
        name, old = self._parameters.get(memory_of(x), ("", x))
        if name not in self.new:
            return x
        return self.new[name].as_strided(x.shape, x.stride(), x.storage_offset() - old.storage_offset())

    def _changeable(self, x: torch.Tensor) -> torch.Tensor:
        name, old = self._parameters[memory_of(x)]
        if name not in self.new:
            self.new[name] = old.detach().clone()
        return self._replacement(x)

    @torch.inference_mode()
    def _fit(self, pairs: list[tuple[Walker, Walker]]) -> None:
        """Each pair is a batch in the dense model and in the pruned one."""
        if not pairs or not (product := pairs[0][1].at):
            return
        wish, rows = self._wishes[product.name], slice(product.rows.start, product.rows.stop)
        has_bias = memory_of(product.bias) in self._parameters and product.bias.shape == (len(product.rows),)  # type: ignore[union-attr]
        moments = Moments(is_centred=product.bias is not None)
        for dense, pruned in pairs:
            assert pruned.at is not None
            moments.add(pruned.at.inputs(pruned.masks), pruned.at.outputs(_target(dense, pruned), pruned.masks))
        if not moments.count:
            return
        xx, yx, x_mean, y_mean = moments.totals()
        matrix = wish.site.frame.matrix(self._changeable(wish.site.parameters()[0]))
        old = matrix[rows].float().unflatten(0, (len(xx), -1))
        weights, keep = fitted(old, xx, yx, wish._replace(allowed=wish.allowed[rows].contiguous()))
        matrix[rows] = weights.flatten(0, 1)
        self._masks.setdefault(product.name, []).append((rows, keep.flatten(0, 1)))
        if has_bias and product.bias is not None:
            self._changeable(product.bias).copy_((y_mean - x_mean @ weights.mT).flatten())

    def pruned(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A weight's matrix and its mask. Rows that the data didn't reach are pruned by magnitude."""
        wish = self._wishes[name]
        matrix = wish.site.frame.matrix(self.new.get(name, wish.site.parameters()[0].detach())).clone()
        keep = wish.structure.masks([wish.site.matrix()], wish.sparsity)[0] & wish.allowed
        for rows, fitted_rows in self._masks.get(name, ()):
            keep[rows] = fitted_rows
        return matrix, keep


def _key(walker: Walker) -> tuple[str, range]:
    product: Product = walker.at  # type: ignore[assignment]
    return product.name, product.rows


def _target(dense: Walker, pruned: Walker) -> torch.Tensor:
    """Where a model routes its tokens by their values, the two may differ. The layer then keeps its own outputs."""
    if not dense.at or _key(dense) != _key(pruned) or dense.result.shape != pruned.result.shape:
        return pruned.result
    if dense.residual is None or pruned.residual is None:
        return dense.result
    return dense.result.float() + dense.residual - pruned.residual
