"""Trains a pruned model to give the dense model's outputs, and those of each of its blocks."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..calls import Batch, batches_of, evaluating, real_rows, tensors_of
from .convert import Model
from .layers import SparseLayer
from .products import naming

MOST_BATCHES = 1 << 16
_RATE = 1.5e-4  # at its peak in a run of a minute, over the root mean square of the sparse weights
_WARM_UP = 0.03  # of the time
_OUTPUT_SHARE = 0.25  # the weight of the model's own output, beside a total of 1 for the blocks'


def distill(model: Model, teacher: nn.Module, data: Iterable[Any], minutes: float) -> Model:
    """Fine-tunes a pruned model on unlabelled inputs, in place, so that it agrees with the model that it came from.

    It trains on the sparse kernels, without dropout, and leaves the embeddings and any parameter that doesn't require
    gradients as they are. If it is interrupted or fails, the model gets its old weights back.

    Args:
        model: from `prune`, in fp32.
        teacher: the dense model. `freeze(dense, int8=True)` is good enough, and leaves more time to train.
        data: batches, each of a form that `example=` takes. They are repeated in random order until the time is up.
            Padding is computed, so sort the texts by length; about 500 tokens a batch work well.
        minutes: how long to train. The learning rate falls to zero at the end.
    """
    if not 0 < minutes < math.inf:
        raise ValueError(f"minutes must be a positive number, not {minutes}.")
    train(model, teacher, batches_of(data, MOST_BATCHES), 60 * minutes, lambda _: None)
    return model


def train(
    model: nn.Module, teacher: nn.Module, batches: list[Batch], seconds: float, tick: Callable[[float], None]
) -> None:
    """`tick` is given the share of the time that has passed."""
    start, names = time.monotonic(), _blocks(model, teacher)
    tables = {id(x) for module in model.modules() if isinstance(module, nn.Embedding) for x in module.parameters()}
    trained = [x for x in model.parameters() if x.requires_grad and id(x) not in tables]
    sparse = [x for module in model.modules() if isinstance(module, SparseLayer) for x in module.parameters(False)]
    if not trained or any(x.dtype.itemsize < 4 for x in trained):
        raise ValueError("distill needs parameters that require gradients, in fp32. Call .float().requires_grad_().")
    kept = torch.cat([x.detach()[x != 0] for x in sparse or trained if x.dim() > 1])
    # A longer run has the time to recover from larger steps.
    peak = _RATE * min(max(seconds / 60, 1), 60) ** 0.625 * float(kept.square().mean().sqrt())
    optimiser = torch.optim.Adam(trained, fused=True, eps=1e-12)
    before = [(x.detach().clone(), x.grad) for x in trained]
    try:
        with evaluating(model), evaluating(teacher), torch.inference_mode(False), torch.enable_grad():
            for number in _shuffled(len(batches)):
                with naming(number):
                    loss = _loss(model, teacher, names, batches[number])
                    if not loss.isfinite():
                        raise ValueError("the outputs have a NaN or an infinity. Leave that batch out.")
                for x, grad in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True):
                    x.grad = grad
                if (done := (time.monotonic() - start) / seconds) >= 1:
                    break
                optimiser.param_groups[0]["lr"] = peak * min(done / _WARM_UP, 1 - done)
                optimiser.step()
                tick(done)
    except BaseException:
        for x, (old, _) in zip(trained, before, strict=True):
            x.detach().copy_(old)
        raise
    finally:
        for x, (_, old_grad) in zip(trained, before, strict=True):
            x.grad = old_grad


def _shuffled(count: int) -> Iterator[int]:
    draw = random.Random(0)
    while True:
        yield from draw.sample(range(count), count)


def _blocks(model: nn.Module, teacher: nn.Module) -> list[str]:
    """The outermost members of lists of modules that hold a sparse layer, such as a Transformer's layers."""
    theirs, names = dict(teacher.named_modules()), list[str]()
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not f"{path}.".startswith(
            tuple(f"{x}." for x in names)
        ):
            for name, child in module.named_children():
                if any(isinstance(x, SparseLayer) for x in child.modules()) and f"{path}.{name}".lstrip(".") in theirs:
                    names.append(f"{path}.{name}".lstrip("."))
    return names


def _loss(model: nn.Module, teacher: nn.Module, names: list[str], batch: Batch) -> torch.Tensor:
    masks = batch.masks(model)
    with torch.no_grad(), _outputs_of(teacher, names) as expected:
        expected.append(main_output(batch.run(teacher)))
    with _outputs_of(model, names) as found:
        found.append(main_output(batch.run(model)))
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = real_rows(ours, masks), real_rows(theirs, masks).float()
        errors.append((ours - theirs).square().sum() / theirs.square().sum().clamp(min=1e-20))
    return _OUTPUT_SHARE * errors[-1] + sum(errors[:-1]) / max(len(errors) - 1, 1)


@contextlib.contextmanager
def _outputs_of(model: nn.Module, names: list[str]) -> Iterator[list[torch.Tensor]]:
    keeper = _Keeper()
    with contextlib.ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(keeper))
        yield keeper.outputs


class _Keeper:
    keeps_outputs = True  # so a frozen or accelerated model treats it as a user's hook

    def __init__(self) -> None:
        self.outputs: list[torch.Tensor] = []

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        self.outputs.append(main_output(output).clone())  # a later op may work in place


def main_output(output: Any) -> torch.Tensor:
    """The logits or the sentence embeddings where a mapping has those, and otherwise the first floating tensor."""
    for name in ("logits", "sentence_embedding") if isinstance(output, dict) else ():
        if name in output:
            return output[name]
    found = [x for x in tensors_of(output) if x.is_floating_point()]
    if not found:
        raise ValueError("the model gives no floating tensor to compare with the original's.")
    return next((x for x in found if x.dim()), found[0])
