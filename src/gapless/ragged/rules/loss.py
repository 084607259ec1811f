"""Losses. A mean is over the real elements."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from ..align import common_form, expanded, require_form
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import STATIC
from ..rearrange import with_static
from ..sizes import Length
from ..tensor import RaggedTensor, host_lengths, mark, stored


@rule(F.cross_entropy, F.nll_loss)
def classify(
    op: Op, x: torch.Tensor, target: torch.Tensor, weight: Any = None, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The classes are in dim 1, as always. A dense target is right-padded."""
    if not isinstance(x, RaggedTensor):
        if not isinstance(target, RaggedTensor) or x.dim() != target.dim() + 1:
            raise mixes_items(op, "got dense logits that don't fit the ragged target")
        x = x.movedim(1, -1).expand_as(target[..., None].expand(*[-1] * target.dim(), x.size(1))).movedim(-1, 1)
    assert isinstance(x, RaggedTensor)
    if x._form.layout.axes > 1:
        x = with_static(x, [1], spare=2)
    form = x._form
    if form.dims[1] != STATIC:
        if form.batch_dim or x.dim() != 2 or weight is not None or target.dim() != 1 or kwargs.get("label_smoothing"):
            raise mixes_items(
                op, "takes its classes from dim 1. For (batch, length, classes), pass logits.transpose(1, 2) or "
                "logits.view(-1, classes)",
            )  # fmt: skip
        return _choose_position(op, x, target, **kwargs)
    soft, classes = target.dim() == x.dim(), form.stored_dim(1)
    target_form = form if soft else form.spliced(1, 2, 0)
    if target.dim() != len(target_form.dims):
        raise ValueError(f"{name_of(op)} got logits of shape {tuple(x.shape)} and a target of {tuple(target.shape)}.")
    if isinstance(target, RaggedTensor):
        require_form("compare", target_form, target)
    labels = expanded("compare", target, target_form)
    loss = op(stored(x).movedim(classes, 1), labels.movedim(classes, 1) if soft else labels, weight, *args, **kwargs)
    return mark(loss, form.spliced(1, 2, 0)) if loss.dim() else loss


def _choose_position(
    op: Op, x: RaggedTensor, target: torch.Tensor, ignore_index: int, reduction: str, **_: Any
) -> torch.Tensor:
    """Each item's positions are its classes, as in finding an answer's start."""
    ignored = target == ignore_index
    chosen = (x.log_softmax(1) if op is F.cross_entropy else x).gather(1, target.masked_fill(ignored, 0)[:, None])
    return F.nll_loss(chosen, -ignored.long(), ignore_index=-1, reduction=reduction)


@rule(
    F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.kl_div, F.poisson_nll_loss,
    F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.hinge_embedding_loss, F.margin_ranking_loss,
)  # fmt: skip
def elementwise(op: Op, *args: Any, **kwargs: Any) -> torch.Tensor:
    given = inspect.signature(op).bind(*args, **kwargs).arguments
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    form = common_form("compare", list(tensors.values()))
    packed = torch.broadcast_tensors(*(expanded("compare", value, form) for value in tensors.values()))
    given.update(zip(tensors, packed, strict=True))
    if given.get("reduction") == "batchmean":
        if form.batch_dim:
            raise mixes_items(op, "with reduction='batchmean' needs the batch dim first")
        return op(**given | {"reduction": "sum"}) / form.layout.batch
    loss = op(**given)
    return mark(loss, form) if loss.dim() else loss


@rule(F.ctc_loss)
def ctc_loss(
    op: Op, log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, **kwargs: Any
) -> torch.Tensor:
    """torch's kernel already stops at each item's length, so padding here costs one copy and no arithmetic."""

    def dense(x: torch.Tensor, given: Any, dim: int) -> tuple[torch.Tensor, Any]:
        if not isinstance(x, RaggedTensor):
            return x, given
        if not isinstance(x.size(dim), Length) or x._form.batch_dim != 1 - dim:
            raise mixes_items(op, "needs log_probs as (length, batch, classes) and targets as (batch, length)")
        if not isinstance(given, torch.Tensor):
            given = [int(n.each[item]) if isinstance(n, Length) else n for item, n in enumerate(given)]
        wanted, own = torch.as_tensor(given).cpu(), host_lengths(x)
        for item in (wanted > own).nonzero()[:1, 0]:
            raise ValueError(
                f"ctc_loss was told that item {item} has length {wanted[item]}, not {own[item]}. Pass x.lengths()."
            )
        return x.padded(), wanted

    (log_probs, input_lengths), (targets, target_lengths) = (
        dense(log_probs, input_lengths, 0),
        dense(targets, target_lengths, 1),
    )
    return op(log_probs, targets, torch.as_tensor(input_lengths), torch.as_tensor(target_lengths), **kwargs)
