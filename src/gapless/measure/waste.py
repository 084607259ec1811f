"""`inspect`: where a model's arithmetic goes, and what `accelerate` makes of it."""

import contextlib
import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..adapters import AccelerateReport, accelerate, restore
from ..adapters.example import ExampleInput
from ..calls import evaluating, tensors_of
from ..ragged import RaggedTensor
from ..ragged.trees import mapped
from ..sparse.convert import densify
from ..sparse.sites import Site, sites_of, weights_of
from .arithmetic import count, watching
from .findings import Layer, Picture, SortedBatches
from .inspection import Inspection
from .timing import interleave, seconds

_ROUNDS, _SECONDS = 3, 1.0
_CORNER = 48, 96  # of a weight, that its picture shows


def inspect(model: nn.Module, /, *args: Any, **kwargs: Any) -> Inspection:
    """Measures the waste in `model(*args, **kwargs)`, and its time as a stock model and accelerated.

    It works on copies, in evaluation mode, so the model stays as it is. Padding is found from a Hugging Face model's
    `attention_mask`, or from inputs that are ragged: the stock model then gets those padded, with no mask.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"inspect needs a torch.nn.Module, not a {type(model).__name__}.")
    return measure(model, ExampleInput(args, kwargs), [], lambda step: None)


def measure(
    model: nn.Module, given: ExampleInput, by_length: list[ExampleInput], begin: Callable[[str], None]
) -> Inspection:
    """`by_length` are batches of items of similar length, which are only timed. `begin` is told of each step."""
    begin("copying the model")
    stock, (args, kwargs) = restore(_copy(model)), given
    densify(stock, [w for w in weights_of(stock) if w.sites[0].slot and not vars(w.sites[0].module).get("activation")])
    padded = ExampleInput(*mapped(lambda x: x.padded() if isinstance(x, RaggedTensor) else x, (args, kwargs)))
    fast, report = _copy(stock), AccelerateReport()
    with evaluating(stock), evaluating(fast), _least_tracking(stock, padded):
        runs = {"before": partial(padded.run, stock), "after": partial(given.run, fast)}
        begin("counting multiplications")
        whole = count(stock, runs["before"])
        real = count(accelerate(fast, parts="ragged", report=report), runs["after"])
        accelerate(fast, report=report)
        begin("comparing the outputs")
        ragged = [x for x in tensors_of((args, kwargs)) if isinstance(x, RaggedTensor)]
        error = None if ragged else max(given.differences(fast, padded.outputs(stock)), default=None)
        device = next(tensors_of((args, kwargs, [*stock.parameters()])), torch.empty(0)).device.type
        begin("timing the batch")
        before, after = _timed(runs, device)
        begin("timing each layer")
        own = [_own_seconds(each, run, device) for each, run in zip((stock, fast), runs.values(), strict=True)]
        when_sorted = None
        if by_length:
            begin("timing batches sorted by length")
            masks = torch.cat([call.masks(stock)[0].flatten() for call in by_length])
            runs = {name: partial(_run_all, by_length, each) for name, each in (("before", stock), ("after", fast))}
            when_sorted = SortedBatches(float(masks.float().mean()), *_timed(runs, device))
    layers, pictures = [], []
    for name, module in stock.named_modules():
        if total := whole.all[name]:
            shown, zeros = name or type(model).__name__, _zero_share(module)
            kept = min(real.all[name] / total, 1)
            shares = 1 - kept, real.by_weights[name] * zeros / total, real.by_zero_coefficients[name] / total
            layers.append(Layer(shown, type(module).__name__, total, *shares, own[0][name], own[1][name]))
            pictures += [_picture(shown, site) for site in sites_of(module) if zeros >= 0.01]
    lengths = [x.offsets().diff() for x in ragged] + [mask.sum(1) for mask in given.masks(stock)]
    found = lengths[0].tolist() if lengths else []
    return Inspection(type(model).__name__, layers, before, after, error, found, report, pictures, when_sorted)


def _timed(runs: dict[str, Any], device: str) -> list[float]:
    interleave(runs, 1, device=device)
    return [statistics.median(times) for times in interleave(runs, _ROUNDS, _SECONDS, device).values()]


def _run_all(calls: list[ExampleInput], model: nn.Module) -> None:
    for call in calls:
        call.run(model)


def _copy(model: nn.Module) -> nn.Module:
    """`torch.nn.utils.prune` leaves results of autograd on a module, which `deepcopy` refuses."""
    held = (x for module in model.modules() for x in vars(module).values() if isinstance(x, torch.Tensor))
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in held if not x.is_leaf})


def _least_tracking(model: nn.Module, call: ExampleInput) -> contextlib.AbstractContextManager[Any]:
    """No autograd, unless the model needs it, as a potential does for its forces."""
    try:
        with torch.no_grad():
            call.run(model)
    except RuntimeError:
        return torch.enable_grad()
    return torch.no_grad()


def _own_seconds(model: nn.Module, run: Callable[[], object], device: str) -> Counter[str]:
    """Each module's median time, less that of the modules that it calls."""
    wait, running, rounds = torch.get_device_module(device).synchronize, list[str](), list[Any]()
    last = 0.0

    def switch() -> None:
        nonlocal last
        wait()
        now = time.perf_counter()
        rounds[-1][running[-1] if running else ""] += now - last
        last = now

    def enter(name: str, _: Any) -> None:
        switch()
        running.append(name)

    def leave(*_: Any) -> None:
        switch()
        running.pop()

    with watching(model, enter, leave):
        for _ in range(_ROUNDS):
            rounds.append(Counter())
            last = time.perf_counter()
            seconds(run, device)
    return Counter({name: statistics.median(each[name] for each in rounds) for name in rounds[0]})


def _zero_share(module: nn.Module) -> float:
    """Attention applies its output layer's weight itself."""
    owners = [module, module.out_proj] if isinstance(module, nn.MultiheadAttention) else [module]
    matrices = [site.matrix() for owner in owners for site in sites_of(owner)]
    cells = sum(matrix.numel() for matrix in matrices)
    return 1 - sum(int(matrix.count_nonzero()) for matrix in matrices) / cells if cells else 0.0


def _picture(name: str, site: Site) -> Picture:
    kept = site.matrix() != 0
    corner = kept[: _CORNER[0], : _CORNER[1]].numpy(force=True).copy()
    return Picture(f"{name}.{site.name}", (kept.size(0), kept.size(1)), 1 - float(kept.float().mean()), corner)
