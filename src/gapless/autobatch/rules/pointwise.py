"""Ops that treat each element alone, and those that work along some dims."""

from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.devices import on_device
from ...ragged.dispatch import ELEMENTWISE, Op, named
from ..draws import dropped
from ..randomness import DROPOUTS, dropout_rate
from .table import Each, Group, lifted_number, require, rule

POINTWISE: set[Op] = {*ELEMENTWISE, F.relu, *named("where")}
_REDUCTIONS = "sum mean nansum nanmean amax amin logsumexp all any var std"


@rule(*POINTWISE)
def pointwise(op: Op, group: Group, *args: Any, **kwargs: Any) -> Any:
    rank = len(group.first.metas[0].shape)
    if lifted_number(group.first) is not None and len(set(numbers := list(map(lifted_number, group.calls)))) > 1:
        x = args[0].tensor
        args = args[0], Each(on_device(torch.tensor(numbers, dtype=x.dtype, device="cpu").numpy(), x.device))
    return op(
        *[x.with_rank(rank) if type(x) is Each else x for x in args],
        **{name: x.with_rank(rank) if type(x) is Each else x for name, x in kwargs.items()},
    )


@rule(*DROPOUTS)
def dropout(op: Op, group: Group, x: Each, *args: Any, **kwargs: Any) -> torch.Tensor:
    if group.keep is None:
        return op(x.tensor, *args, **kwargs)
    return dropped(x.tensor, group.keep, dropout_rate(group.first))


@rule("to type_as float double half bfloat16 long int bool clone detach contiguous")
def convert(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Only the dtype matters: a batch has no strides of its own."""
    found = group.every(x).to(group.first.metas[0].dtype, copy=not group.first.is_view)
    return found if group.first.metas[0].requires_grad else found.detach()


def shifted(dim: Any, rank: int) -> Any:
    require(rank and dim is not None and not isinstance(dim, bool | str), "its dim is not given as a number")
    return dim % rank + 1 if isinstance(dim, int) else [shifted(each, rank) for each in dim]


def _along(position: int, default: Any = None) -> Any:
    """A rule for ops whose dim is this argument after the first."""

    def along(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> Any:
        given = [group.every(a) if isinstance(a, Each | torch.Tensor) else a for a in args]
        options = {name: group.every(a) if isinstance(a, Each | torch.Tensor) else a for name, a in kwargs.items()}
        if len(given) > position:
            given[position] = shifted(given[position], x.dim())
        else:
            options["dim"] = shifted(options.get("dim", default), x.dim())
        return op(group.every(x), *given, **options)

    return along


along_first = rule("softmax log_softmax cumsum cumprod logcumsumexp gather narrow select")(_along(0))
rule("sort argsort glu")(_along(0, -1))
rule("topk")(_along(1, -1))
rule("chunk split")(_along(1, 0))
rule("unbind")(_along(0, 0))
rule(F.normalize)(_along(1))


@rule("flip")
def flip(op: Op, group: Group, x: Each, *order: Any, dims: Any = None) -> torch.Tensor:
    return x.tensor.flip(shifted(dims or (order if isinstance(order[0], int) else order[0]), x.dim()))


@rule(_REDUCTIONS)
def reduce(op: Op, group: Group, x: Each, *args: Any, **kwargs: Any) -> Any:
    dim = args[0] if args else kwargs.pop("dim", None)
    return along_first(op, group, x, range(x.dim()) if dim is None or dim == () else dim, *args[1:], **kwargs)


@rule("max min argmax argmin")
def extreme(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> Any:
    if len(group.first.inputs) > 1:
        return pointwise(torch.maximum if op.__name__ == "max" else torch.minimum, group, x, *args, **kwargs)
    if args or kwargs:
        return along_first(op, group, x, *args, **kwargs)
    if op.__name__.startswith("arg"):
        return op(x.with_rank(1).flatten(1), 1)
    return reduce(torch.amax if op.__name__ == "max" else torch.amin, group, x)
