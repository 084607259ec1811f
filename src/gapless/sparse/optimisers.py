"""Refuses an optimiser whose step needs a weight's rows and columns, by watching what its first step does."""

import weakref
from typing import Any

import torch

from ..torch_private import as_plain_tensors, tree_map_only

REMEDY = "Use dense layers with zeros, such as those of layer.to_dense(), under gapless.accelerate."
# These mix rows and columns, or count the zeros.
_OF_THE_MATRIX = (
    "matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "einsum", "tensordot", "outer", "svd", "qr",
    "svd_lowrank", "eigh", "matrix_norm", "cosine_similarity", "mean", "std", "var", "std_mean", "var_mean", "median",
)  # fmt: skip
# These do if they are given some of the dims.
_ALONG_DIMS = ("sum", "norm", "vector_norm", "normalize", "amax", "amin", "max", "min", "cumsum")
_passed: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_watches: weakref.WeakKeyDictionary[torch.optim.Optimizer, "_Watch"] = weakref.WeakKeyDictionary()


class _Watch:
    """One step of an optimiser. The gradients, and what is computed from them, are `_Watched` until it ends."""

    def __init__(self, name: str, parameters: list[torch.Tensor]) -> None:
        self.name, self.has_seen_ops = name, False
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        # A closure makes the gradients during the step.
        self._hooks = [x.register_post_accumulate_grad_hook(lambda x: self.add(x.grad)) for x in parameters]
        for parameter in parameters:
            self.add(parameter.grad)

    def add(self, x: Any) -> None:
        if type(x) is torch.Tensor and x.dim() > 1:
            x.__class__ = _Watched
            vars(x)["watch"] = self
            self._tensors.append(weakref.ref(x))

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for held in self._tensors:
            if (x := held()) is not None:
                x.__class__ = torch.Tensor
                del vars(x)["watch"]
        self._tensors = []


class _Watched(torch.Tensor):
    watch: _Watch

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operands: list[_Watched] = []
        tree_map_only(_Watched, operands.append, (args, kwargs))
        watch, name = operands[0].watch, op.__name__.strip("_").removeprefix("linalg_")
        watch.has_seen_ops = True
        with as_plain_tensors():
            if name in _OF_THE_MATRIX or (name in _ALONG_DIMS and _keeps_a_dim(op, args, kwargs or {})):
                watch.end()
                raise RuntimeError(  # torch's operators would swallow a TypeError
                    f"{watch.name} needs a weight's rows and columns (it calls {name}), and a sparse layer has only "
                    f"nonzeros. {REMEDY}"
                )
            result = op(*args, **(kwargs or {}))
            tree_map_only(torch.Tensor, watch.add, args[0] if result is None else result)
        return result


def _keeps_a_dim(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a reduction gives several numbers for a small matrix, however its dims were given."""
    if any(isinstance(x, torch.Tensor) for x in args[1:]):  # the larger or smaller of two
        return False
    result = op(args[0].new_ones([2] * args[0].dim()), *args[1:], **kwargs)
    return (result[0] if isinstance(result, tuple) else result).numel() > 1


def before_step(optimiser: torch.optim.Optimizer, kind: type[torch.Tensor]) -> None:
    """`kind` is the type of a sparse layer's parameter."""
    if optimiser in _passed:
        return
    if optimiser in _watches:  # the last step raised
        _watches.pop(optimiser).end()
    parameters = [x for group in optimiser.param_groups for x in group["params"] if type(x) is kind and x.requires_grad]
    if parameters:
        _watches[optimiser] = _Watch(type(optimiser).__name__, parameters)


def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if (watch := _watches.pop(optimiser, None)) is not None:
        watch.end()
        if watch.has_seen_ops:
            _passed.add(optimiser)
