"""Pruning, at once or over the course of fine-tuning."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import nn

from ..calls import batches_of
from ..kernels import spmm
from ..progress import progress_bar
from .convert import Model, avoid_fused_paths, install, plain_copy
from .masks import Structure
from .products import survey
from .refit import MOST_BATCHES, Refit, Wish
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
    data: Iterable[Any] | None = None,
) -> Model:
    """Removes the smallest weights of the linear layers, attention projections and 2-D convolutions, in place.

    The layers become sparse ones, so pruned weights stay zero. What was pruned before stays pruned.

    sparsity: the share to remove, of each layer or, with `scope="global"`, of all together.
    block: removes whole blocks of (outputs, inputs), by their mean magnitude.
    n_of_m: `(2, 4)` keeps the 2 largest of every 4 consecutive inputs. `sparsity` may then be left out.
    exclude: modules to leave out, with all that they hold, or their names, which may have wildcards.
    optimizer: is moved over to the new parameters, with its state. Any other must be created afterwards.
    data: batches of the model's usual inputs, each of a form that `example=` takes; the first 128 are used. Each layer
        then keeps the weights that matter on those, and they and its bias are refitted to the dense model's outputs.
        That keeps far more accuracy. About 10,000 tokens are enough, and they need no labels.
    """
    sparsity = _checked(sparsity, block, n_of_m, scope)
    weights = _chosen(model, exclude)
    structure = Structure((block[0], block[1]), n_of_m)
    if data is not None:
        _refit(model, weights, sparsity, structure, scope, data, optimizer)
        return model
    for together in [weights] if scope == "global" else [[weight] for weight in weights]:
        matrices = [weight.sites[0].matrix() for weight in together]
        for weight, matrix, keep in zip(together, matrices, structure.masks(matrices, sparsity), strict=True):
            _replace(weight, matrix, keep & weight.sites[0].pattern_mask(), optimizer)
    avoid_fused_paths(model)
    return model


def _refit(
    model: nn.Module,
    weights: list[Weight],
    sparsity: float,
    structure: Structure,
    scope: str,
    data: Iterable[Any],
    optimizer: torch.optim.Optimizer | None,
) -> None:
    """All is worked out on a copy, so a failure leaves the model as it was."""
    batches, twin, shares = batches_of(data, MOST_BATCHES), plain_copy(model).eval(), [sparsity] * len(weights)
    if scope == "global":
        masks = structure.masks([weight.sites[0].matrix() for weight in weights], sparsity)
        shares = [1 - int(mask.sum()) / mask.numel() for mask in masks]
    sites = {weight.names[0]: weight.sites[0] for weight in weights_of(twin)}
    wishes = {
        weight.names[0]: Wish(sites[weight.names[0]], share, structure, weight.sites[0].pattern_mask())
        for weight, share in zip(weights, shares, strict=True)
    }
    survey(twin, {name: wish.site.parameters()[0] for name, wish in wishes.items()}, batches)
    with progress_bar(True) as bar:
        bar.start("Refitting the layers", len(wishes))
        fit = Refit(twin, wishes, batches, bar.advance)
    take_fit(model, weights, fit, optimizer)


def take_fit(
    model: nn.Module, weights: list[Weight], fit: Refit, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """These weights become sparse. Whatever else was fitted takes its new values."""
    for name, x in model.named_parameters():
        if name in fit.new and not any(name in weight.names for weight in weights):
            x.detach().copy_(fit.new[name])
    for weight in weights:
        matrix, keep = fit.pruned(weight.names[0])
        _replace(weight, matrix, keep, optimizer)
        site = weight.sites[0]
        assert site.slot is not None
        values = spmm.stored(nonzeros(matrix, keep)[1], site.slot.pattern)  # it may have kept its old parameter
        site.parameters()[0].detach().view(-1).copy_(values)
    avoid_fused_paths(model)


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
