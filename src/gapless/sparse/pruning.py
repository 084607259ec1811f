"""Pruning by magnitude, at once or over the course of fine-tuning."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..kernels import spmm
from .convert import Model, avoid_fused_paths, install
from .sites import Weight, weights_of
from .slot import new_parameter, nonzeros


def prune(
    model: Model,
    sparsity: float | None = None,
    block: tuple[int, int] = (1, 1),
    *,
    n_of_m: tuple[int, int] | None = None,
    scope: Literal["layer", "global"] = "layer",
    exclude: Iterable[str | nn.Module] = (),
    optimizer: torch.optim.Optimizer | None = None,
) -> Model:
    """Removes the smallest weights of the linear layers, attention projections and 2-D convolutions, in place.

    The layers become sparse ones, so pruned weights stay zero. What was pruned before stays pruned.

    sparsity: the share to remove, of each layer or, with `scope="global"`, of all together.
    block: removes whole blocks of (outputs, inputs), by their mean magnitude.
    n_of_m: `(2, 4)` keeps the 2 largest of every 4 consecutive inputs. `sparsity` may then be left out.
    exclude: modules to leave out, with all that they hold, or their names, which may have wildcards.
    optimizer: is moved over to the new parameters, with its state. Any other must be created afterwards.
    """
    sparsity = _checked(sparsity, block, n_of_m, scope)
    weights = _chosen(model, exclude)
    for together in [weights] if scope == "global" else [[weight] for weight in weights]:
        scores = [_scores(weight, block, n_of_m) for weight in together]
        for weight, keep in zip(together, _largest(scores, sparsity), strict=True):
            site = weight.sites[0]
            matrix = site.matrix()
            keep = keep.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(matrix), : matrix.size(1)]
            _replace(weight, matrix, keep.to(matrix.device) & site.pattern_mask(), optimizer)
    avoid_fused_paths(model)
    return model


class GradualPruning:
    """Raises the sparsity during fine-tuning, fast at first and then slowly (Zhu and Gupta's cubic schedule, 2017).

    Call `step()` after each step of the optimiser. It prunes every `every` steps after `start`, and reaches
    `sparsity` at step `stop`. `options` go to `prune`.
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float | None,
        optimizer: torch.optim.Optimizer,
        stop: int,
        start: int = 0,
        every: int = 10,
        **options: Any,
    ) -> None:
        if not 0 <= start < stop or every < 1:
            raise ValueError(f"need 0 <= start < stop and every >= 1, not start={start}, stop={stop}, every={every}.")
        if unknown := options.keys() - {"block", "n_of_m", "scope", "exclude"}:
            raise TypeError(f"prune has no option {unknown.pop()!r}.")
        options["exclude"] = _listed(options.get("exclude", ()))
        _chosen(model, options["exclude"])
        self._final = _checked(
            sparsity, options.get("block", (1, 1)), options.get("n_of_m"), options.get("scope", "layer")
        )
        self._model, self._optimizer, self._options = model, optimizer, options
        self._start, self._stop, self._every = start, stop, every
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        done, span = self._steps - self._start, self._stop - self._start
        if 0 < done <= span and (done == span or done % self._every == 0):
            prune(self._model, self._final * (1 - (1 - done / span) ** 3), optimizer=self._optimizer, **self._options)

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._steps = state["steps"]


def _checked(sparsity: float | None, block: Any, n_of_m: Any, scope: str) -> float:
    for name, pair in (("block", block), ("n_of_m", n_of_m or (1, 1))):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(type(n) is int and n > 0 for n in pair)):
            raise ValueError(f"{name} must be two positive integers, not {pair!r}.")
    if scope not in ("layer", "global"):
        raise ValueError(f'scope must be "layer" or "global", not {scope!r}.')
    if n_of_m and (n_of_m[0] > n_of_m[1] or tuple(block) != (1, 1)):
        raise ValueError(f"n_of_m keeps n <= m single weights, so it can't be {n_of_m} with blocks of {block}.")
    most = 1 - n_of_m[0] / n_of_m[1] if n_of_m else 1
    if sparsity is None and n_of_m:
        return most
    if sparsity is None or not 0 <= sparsity <= most + 1e-9:
        raise ValueError(f"sparsity is the share of weights to remove, from 0 to {most:.3g}, not {sparsity}.")
    return sparsity


def _listed(exclude: Any) -> list[Any]:
    return [exclude] if isinstance(exclude, str | nn.Module) else list(exclude)


def _chosen(model: nn.Module, exclude: Iterable[str | nn.Module]) -> list[Weight]:
    modules, left_out = list(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for entry in _listed(exclude):
        matches = [
            m for name, m in modules if m is entry or (isinstance(entry, str) and fnmatch.fnmatchcase(name, entry))
        ]
        if not matches:
            shown = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            raise ValueError(f"can't exclude {shown}: the model has no such module. See model.named_modules().")
        left_out.update(inner for module in matches for inner in module.modules())
    weights = [weight for weight in weights_of(model) if left_out.isdisjoint(site.module for site in weight.sites)]
    # A weight that is all zero has yet to be trained, and pruning it would stop that for good.
    weights = [w for w in weights if w.sites[0].slot or w.sites[0].is_masked or w.sites[0].matrix().any()]
    if not weights:
        raise ValueError(
            f"{type(model).__name__} has no weight to prune: no Linear, Conv2d or attention layer that is not "
            "excluded, all zero, or tied to an embedding."
        )
    return weights


def _scores(weight: Weight, block: tuple[int, int], n_of_m: tuple[int, int] | None) -> torch.Tensor:
    """The mean magnitude of each block. The weights that N:M keeps score infinity."""
    scores = weight.sites[0].matrix().float().abs().cpu().nan_to_num_(torch.inf, torch.inf)
    if n_of_m:
        runs = F.pad(scores, (0, -scores.size(1) % n_of_m[1]), value=-1).unflatten(1, (-1, n_of_m[1]))
        return runs.scatter(2, runs.topk(n_of_m[0]).indices, torch.inf).flatten(1)[:, : scores.size(1)]
    if tuple(block) == (1, 1) or not scores.numel():
        return scores
    size = (min(block[0], len(scores)), min(block[1], scores.size(1)))
    return F.avg_pool2d(scores[None], size, ceil_mode=True)[0]


def _largest(scores: list[torch.Tensor], sparsity: float) -> list[torch.Tensor]:
    """Masks that drop exactly the smallest share of all the scores; of equal ones, the first."""
    flat = torch.cat([part.flatten() for part in scores]).numpy()
    keep, dropped = np.ones(len(flat), dtype=bool), round(sparsity * len(flat))
    if dropped:
        threshold = np.partition(flat, dropped - 1)[dropped - 1]
        keep = (flat > threshold) | (flat == np.inf) & (sparsity < 1)
        if threshold < np.inf:
            keep[np.flatnonzero(flat == threshold)[dropped - np.count_nonzero(flat < threshold) :]] = True
    parts = torch.from_numpy(keep).split([part.numel() for part in scores])
    return [mask.view(part.shape) for mask, part in zip(parts, scores, strict=True)]


def _replace(weight: Weight, matrix: torch.Tensor, keep: torch.Tensor, optimizer: torch.optim.Optimizer | None) -> None:
    site = weight.sites[0]
    (pattern, values), frame, olds = nonzeros(matrix, keep), site.frame, site.parameters()
    before = site.slot.pattern if site.slot else None
    if before is not None and before.count == pattern.count:
        return

    def moved(state: torch.Tensor) -> torch.Tensor:
        dense = frame.matrix(state) if before is None else spmm.dense(state.view(-1), before)
        return spmm.stored(spmm.compact(dense.reshape(-1), pattern).clone(), pattern).view(new.shape)

    elementwise = len(olds) == 1 and (before is not None or olds[0].shape == frame.shape)
    new = new_parameter(values, pattern, frame, site.is_trained)
    new.grad = moved(olds[0].grad) if elementwise and olds[0].grad is not None else None
    install(weight, pattern, new)
    if optimizer:
        _hand_over(optimizer, olds, new, moved if elementwise else None)


def _hand_over(
    optimizer: torch.optim.Optimizer,
    olds: list[nn.Parameter],
    new: nn.Parameter,
    moved: Callable[[torch.Tensor], torch.Tensor] | None,
) -> None:
    """Puts `new` in the place of `olds`. `moved` takes a tensor like the first old one to the new one's form."""
    for group in optimizer.param_groups:
        for at in reversed([n for n, held in enumerate(group["params"]) if any(held is old for old in olds)]):
            if group["params"][at] is olds[0]:
                group["params"][at] = new
            else:
                del group["params"][at]
    state, *_ = [optimizer.state.pop(old, {}) for old in olds]
    shaped = {name: x for name, x in state.items() if isinstance(x, torch.Tensor) and x.dim()}
    # State of another shape, such as Adafactor's factors, starts afresh.
    if state and moved and all(x.shape == olds[0].shape for x in shaped.values()):
        optimizer.state[new] = state | {name: moved(x) for name, x in shaped.items()}
