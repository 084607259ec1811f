"""Gives pruned linear layers, attention and convolutions a `forward` that skips their zeros. Nothing else changes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ..kernels.spmm.reading import Reader, pruned_linear
from ..sparse.convert import is_pruned
from ..sparse.sites import Site, conv1d_class, sites_of
from ..sparse.slot import Frame
from ..sparse.weight import Source, as_pair, weight_of
from ..torch_private import as_plain_tensors, own_parameters, parameter_of, pruning_mask
from .dense import run_dense
from .patching import is_patched, patch, unpatch
from .report import Log

_READERS = "_gapless_readers"  # on a module: one for each of its pruned weights
_FUSED = "_gapless_fused"  # on an encoder layer: the setting that lets torch run it as one dense op


def adapt(model: nn.Module, log: Log) -> None:
    for module in model.modules():
        for site in sites_of(module):
            if site.slot:
                log.changed(module, f"its {site.name} is {1 - site.slot.pattern.density:.0%} sparse")
            elif is_pruned(site):
                _adapt_weight(site, log)
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and _READERS in vars(module.out_proj):
            _give_forward(module)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(_READERS in vars(m) for m in module.modules()):
            vars(module).setdefault(_FUSED, module.activation_relu_or_gelu)
            module.activation_relu_or_gelu = 0


def _adapt_weight(site: Site, log: Log) -> None:
    if not _give_forward(site.module):
        log.skipped(site.module, "something else has replaced its forward")
        return
    kept, readers = site.pattern_mask(), vars(site.module).setdefault(_READERS, {})
    if site.name not in readers:
        readers[site.name] = Reader(site.frame.weight(kept.contiguous()), site.frame.transposed)
    log.changed(site.module, f"its {site.name} is {1 - int(kept.count_nonzero()) / max(kept.numel(), 1):.0%} sparse")


def _give_forward(module: nn.Module) -> bool:
    stock = type(module).forward
    is_linear = stock is nn.Linear.forward or stock is getattr(conv1d_class(), "forward", None)
    function = run_linear if is_linear else run_with_sparse_weights
    if "forward" not in vars(module) or is_patched(module, run_dense):
        patch(module, function)
    return is_patched(module, function)


def restore(model: nn.Module) -> None:
    unpatch(model, run_linear)
    unpatch(model, run_with_sparse_weights)
    for module in model.modules():
        vars(module).pop(_READERS, None)
        if _FUSED in vars(module):
            module.activation_relu_or_gelu = vars(module).pop(_FUSED)


def _reader_of(module: nn.Module, name: str) -> Reader | None:
    """None also if `gapless.sparse.prune` has made the weight compact since."""
    return None if Site(module, name).slot else vars(module).get(_READERS, {}).get(name)


def _mask_of(module: nn.Module, name: str) -> torch.Tensor | None:
    """That of `torch.nn.utils.prune`, or of a sparsifier from `torch.ao.pruning`."""
    if name in own_parameters(module):
        return None
    if parametrize.is_parametrized(module, name):
        last = list(module.get_submodule(f"parametrizations.{name}").children())[-1]
        return last.get_buffer("mask") if type(last).__name__ == "FakeSparsity" else None
    return pruning_mask(module, name)


def run_linear(module: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    reader = None if torch.compiler.is_compiling() else _reader_of(module, "weight")
    if reader is None or kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor):
        return type(module).forward(module, *args, **kwargs)
    weight, bias = parameter_of(module, "weight"), parameter_of(module, "bias")
    return pruned_linear(args[0], weight, bias, _mask_of(module, "weight"), reader)


def run_with_sparse_weights(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`, in which products with its pruned weights run sparse."""
    if torch.compiler.is_compiling() or any(getattr(x, "is_nested", False) for x in args):
        return type(module).forward(module, *args, **kwargs)
    with _SparseWeights(module):
        return type(module).forward(module, *args, **kwargs)


# Where `F.multi_head_attention_forward` takes each weight, and the input that it multiplies.
_PROJECTIONS = {"q_proj_weight": 0, "k_proj_weight": 1, "v_proj_weight": 2}
_PACKED_PROJECTION, _OUT_PROJECTION = 5, 11


class _SparseWeights(TorchFunctionMode):
    """A reader checks the values that it is given, so any weight of the right shape is safe to hand it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module, args, kwargs = self._module, list(args), dict(kwargs or {})
        if op is F.linear and len(args) > 1 and (reader := _reader_of(module, "weight")) and not reader.transposed:
            bias = args[2] if args[2:] else kwargs.get("bias")
            return pruned_linear(args[0], args[1], bias, self._mask(module, "weight", args[1]), reader)
        if op is F.conv2d and len(args) > 1 and type(args[0]) is torch.Tensor and isinstance(module, nn.Conv2d):
            images = len(args[0]) if args[0].dim() == 4 and args[0].stride(1) == 1 else 1  # channels last share a panel
            windows = images * args[0].shape[-2:].numel() // math.prod(as_pair(module.stride))
            args[1] = self._sparse(module, "weight", args[1], windows, module.groups)
        if op is F.multi_head_attention_forward and len(args) > _OUT_PROJECTION:
            with as_plain_tensors():
                tokens = [x.numel() // max(x.size(-1), 1) for x in args[:3]]
            args[_PACKED_PROJECTION] = self._sparse(module, "in_proj_weight", args[_PACKED_PROJECTION], max(tokens))
            args[_OUT_PROJECTION] = self._sparse(
                module.get_submodule("out_proj"), "weight", args[_OUT_PROJECTION], tokens[0]
            )
            for name, at in _PROJECTIONS.items():
                kwargs[name] = self._sparse(module, name, kwargs.get(name), tokens[at])
        return op(*args, **kwargs)

    @staticmethod
    def _mask(module: nn.Module, name: str, weight: torch.Tensor) -> torch.Tensor | None:
        """A mask says which gradients are needed only of the very weight that it was applied to."""
        is_masked = weight is vars(module).get(name) or type(module).forward.__module__.startswith("torch.nn.")
        return _mask_of(module, name) if is_masked else None

    def _sparse(self, module: nn.Module, name: str, weight: Any, tokens: int, groups: int = 1) -> Any:
        reader = _reader_of(module, name)
        if reader is None or weight is None:
            return weight
        mask = self._mask(module, name, weight)
        if mask is None and weight.requires_grad and torch.is_grad_enabled():
            return weight
        found = reader.nonzeros(weight, mask, tokens, groups)
        return weight if found is None else weight_of(Source(*found, Frame(tuple(weight.shape))))
