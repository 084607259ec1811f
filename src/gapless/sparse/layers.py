"""The sparse layers. Each is a subclass of the stock layer that it stands for."""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels import spmm
from ..kernels.spmm import Pattern
from ..torch_private import border_of, copy_border, is_assigning, own_parameters, parameter_of
from .parameter import Nonzeros
from .sites import Site, conv1d_class
from .slot import Frame, Slot, new_parameter, nonzeros
from .weight import Source, SparseWeight, as_pair, weight_of

Pair = tuple[int, int]
_ACTIVATION_MODULES: dict[Any, Any] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
}
_STILL_FITS = 0.99  # of a pattern's entries: loaded weights that fill this many keep the pattern and the parameter


class SparseLayer(nn.Module):
    """A module some of whose weights are sparse. Its `state_dict` has the stock keys and shapes."""

    _slots: dict[str, Slot]

    def _source(self, name: str) -> Source:
        slot = self._slots[name]
        return Source(slot.values(self, name).view(-1), slot.pattern, slot.frame, parameter=own_parameters(self)[name])

    def __getattr__(self, name: str) -> Any:
        slots = self.__dict__.get("_slots", ())
        if name in slots:
            return weight_of(self._source(name))
        if name.endswith("_values") and name.removesuffix("_values") in slots:
            return own_parameters(self)[name.removesuffix("_values")]
        return super().__getattr__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(f"{name}_values" for name in self._slots)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("_slots", ()):
            super().__setattr__(name, value)
        elif not isinstance(value, SparseWeight) or value._source.parameter is not own_parameters(self)[name]:
            raise AttributeError(
                f"can't replace the {name} of a {type(self).__name__}. Use load_state_dict, or work on to_dense()."
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle can't name a class that was made at run time. Saved models name `_blank`, so it must stay here."""
        if "_stock" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, (_stock_class(self),), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle gives plain parameters. In those of gapless 0.1, they are vectors named `<name>_values`."""
        super().__setstate__(state)
        parameters = own_parameters(self)
        for name in self._slots:
            if f"{name}_values" in parameters:
                _rename_parameter(self, f"{name}_values", name, parameters[f"{name}_values"])
            Nonzeros.adopt(parameters[name], 4 if isinstance(self, nn.Conv2d) else 2)

    def extra_repr(self) -> str:
        notes = [super().extra_repr()]
        for name, slot in self._slots.items():
            block = "" if slot.pattern.block == (1, 1) else " in {}x{} blocks".format(*slot.pattern.block)
            notes.append(f"{name}={1 - slot.pattern.density:.1%} sparse{block}")
        return ", ".join(filter(None, notes))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        for name, tensor in own.items():
            if name in self._slots:
                tensor = weight_of(self._source(name) if keep_vars else self._source(name).detached())
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        (missing, _, errors), state = reports, dict(state)
        for name, slot in self._slots.items():
            weight, current = state.pop(prefix + name, None), self._source(name)
            if weight is None:
                missing.append(prefix + name)
            elif not isinstance(weight, torch.Tensor) or weight.shape != slot.frame.shape:
                found = tuple(weight.shape) if isinstance(weight, torch.Tensor) else type(weight).__name__
                errors.append(f"size mismatch for {prefix}{name}: got {found}, but the layer has {slot.frame.shape}.")
            else:
                weight = weight.detach().clone() if isinstance(weight, SparseWeight) else weight.detach()
                _take(slot, current, weight if is_assigning(metadata) else weight.to(current.values))
            state[prefix + name] = own_parameters(self)[name]
        slots, vars(self)["_slots"] = self._slots, {}  # with `assign`, torch sets each parameter to itself
        try:
            super()._load_from_state_dict(state, prefix, metadata, strict, *reports)
        finally:
            vars(self)["_slots"] = slots

    def to_dense(self) -> nn.Module:
        """The stock layer, with copies of the weights and zeros where they were pruned; then its activation, if any."""
        if self.__dict__.get("activation"):
            return nn.Sequential(self._dense_copy(), _ACTIVATION_MODULES[self.activation]()).train(self.training)
        return self._dense_copy()

    def _dense_copy(self) -> nn.Module:
        memo: dict[int, Any] = {id(m._slots): {} for m in self.modules() if isinstance(m, SparseLayer)}
        twin = copy.deepcopy(self, memo)
        for layer, plain in zip(self.modules(), twin.modules(), strict=True):
            if isinstance(layer, SparseLayer):
                plain.__class__ = _stock_class(layer)
                del vars(plain)["_slots"]
                for name in layer._slots:
                    source = layer._source(name)
                    weight = nn.Parameter(source.whole().detach(), source.requires_grad)
                    own_parameters(plain)[name] = weight
        return twin


def _take(slot: Slot, current: Source, weight: torch.Tensor) -> None:
    if (weight.dtype, weight.device) == (current.values.dtype, current.values.device):
        values = current.from_dense(weight)
        if weight.count_nonzero() == values.count_nonzero() >= _STILL_FITS * slot.pattern.count:
            current.values.detach().copy_(values)
            return
    pattern, values = nonzeros(slot.frame.matrix(weight))
    slot.fill(pattern, new_parameter(values, pattern, slot.frame, current.requires_grad))


class _Fused(SparseLayer):
    """A layer whose product runs without reading `.weight`, and may apply an activation as it stores its results."""

    activation: str | None = None

    def _start_sparse(self, activation: str | None) -> None:
        """Ends a constructor, whose stock part has drawn a dense weight."""
        frame = Frame(tuple(self.weight.shape))
        full = Pattern.of(torch.ones(frame.matrix_shape, dtype=torch.bool, device="cpu"))
        hold(self, "weight", Slot(frame, full), new_parameter(self.weight.flatten(), full, frame, True))
        self.activation = _checked_activation(activation)

    def reset_parameters(self) -> None:
        """Draws new weights as the stock layer does, and keeps the pattern."""
        if "_slots" not in vars(self):
            return super().reset_parameters()  # type: ignore[misc]
        source = self._source("weight")
        reach = max(source.pattern.columns, 1) ** -0.5
        with torch.no_grad():
            source.values.copy_(source.from_dense(source.whole().uniform_(-reach, reach)))
            if self.bias is not None:
                self.bias.uniform_(-reach, reach)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")


class SparseLinear(_Fused, nn.Linear):
    """`nn.Linear` for a pruned weight. `activation` is None, "relu", "gelu", "gelu_tanh" or "silu".

    Make one with `from_dense` or `from_csr`. The constructor's has no zeros until `load_state_dict` brings some.
    """

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_sparse(activation)

    @classmethod
    def from_dense(cls, linear: nn.Module, activation: str | None = None) -> Self:
        """A layer with copies of the nonzero weights and the bias of an `nn.Linear` or of GPT-2's `Conv1D`."""
        if not isinstance(linear, (nn.Linear, conv1d_class())):
            raise TypeError(f"from_dense needs an nn.Linear or GPT-2's Conv1D, not a {type(linear).__name__}.")
        _warn_of_own_forward(linear)
        site = Site(linear, "weight")
        layer = cls._of(*nonzeros(site.matrix(), site.pattern_mask()), linear.bias, activation, site.is_trained)
        return layer.train(linear.training)

    @classmethod
    def from_csr(cls, matrix: torch.Tensor, bias: torch.Tensor | None = None, activation: str | None = None) -> Self:
        """A layer with a copy of an `(outputs, inputs)` CSR tensor. Its stored zeros stay trainable."""
        if matrix.layout != torch.sparse_csr or matrix.dim() != 2 or not matrix.is_floating_point():
            raise TypeError(
                f"from_csr needs a floating CSR matrix, not {matrix.dtype} of {tuple(matrix.shape)} in {matrix.layout}."
            )
        if bias is not None and bias.shape != matrix.shape[:1]:
            raise ValueError(f"the bias must have shape ({len(matrix)},), not {tuple(bias.shape)}.")
        indices = (x.numpy(force=True) for x in (matrix.crow_indices(), matrix.col_indices()))
        pattern = Pattern((matrix.size(0), matrix.size(1)), *indices)
        if matrix.values().shape != (pattern.count,):
            raise ValueError(f"the matrix has {pattern.count} indices, but values of {tuple(matrix.values().shape)}.")
        return cls._of(pattern, matrix.values(), bias, activation, True)

    @classmethod
    def _of(
        cls, pattern: Pattern, values: torch.Tensor, bias: torch.Tensor | None, activation: str | None, trained: bool
    ) -> Self:
        layer: Any = nn.Linear(pattern.columns, pattern.rows, bias is not None, device="meta")
        return _finish(layer, cls, Frame(pattern.shape), pattern, values, bias, activation, trained)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        slot, bias = self._slots["weight"], parameter_of(self, "bias")
        return spmm.sparse_linear(input, slot.values(self, "weight"), slot.pattern, bias, self.activation)


class SparseConv2d(_Fused, nn.Conv2d):
    """`nn.Conv2d` for a pruned weight, with all of its settings. See `SparseLinear`."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_sparse(activation)

    @classmethod
    def from_dense(cls, conv: nn.Conv2d, activation: str | None = None) -> Self:
        """A layer with the settings of `conv`, and copies of its nonzero weights and its bias."""
        if not isinstance(conv, nn.Conv2d):
            raise TypeError(f"from_dense needs an nn.Conv2d, not a {type(conv).__name__}.")
        _warn_of_own_forward(conv)
        names = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
        layer = nn.Conv2d(**{name: getattr(conv, name) for name in names.split()}, device="meta")
        copy_border(conv, layer)
        site = Site(conv, "weight")
        pattern, values = nonzeros(site.matrix(), site.pattern_mask())
        return _finish(layer, cls, site.frame, pattern, values, conv.bias, activation, site.is_trained).train(
            conv.training
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        slot = self._slots["weight"]
        if self.padding_mode != "zeros":
            input = F.pad(input, border_of(self), self.padding_mode)
        settings = (slot.frame.shape, self.stride, self.padding if self.padding_mode == "zeros" else 0, self.dilation)
        is_cached = list not in map(type, settings) and not torch.compiler.is_compiling()
        window, after = (_cached_window if is_cached else _window)(*settings, self.groups)
        values, bias = slot.values(self, "weight"), parameter_of(self, "bias")
        return spmm.conv2d(input, values, slot.pattern, bias, window, after, self.activation)


def _window(shape: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: int) -> tuple[spmm.Window, Pair]:
    """And how many zeros come after an image's last cell."""
    size, dilation = as_pair(shape[2:]), as_pair(dilation)
    before = after = as_pair(0 if padding in ("valid", "same") else padding)
    if padding == "same":
        height, width = (gap * (n - 1) for n, gap in zip(size, dilation, strict=True))
        before, after = (height // 2, width // 2), (height - height // 2, width - width // 2)
    return spmm.Window(size, as_pair(stride), before, dilation, groups), after


_cached_window = functools.lru_cache(1024)(_window)


class _Transposed(SparseLayer):
    """For GPT-2's `Conv1D`, a linear layer that stores its weight the other way round."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        slot = self._slots["weight"]
        return spmm.sparse_linear(x, slot.values(self, "weight"), slot.pattern, self.bias, None)


@functools.cache
def sparse_class(stock: Any) -> type[SparseLayer]:
    """A subclass that has its own `forward` keeps it, and gets its speed through `.weight`."""
    if stock in (nn.Linear, nn.Conv2d):
        return SparseLinear if stock is nn.Linear else SparseConv2d
    bases: tuple[type, ...] = (SparseLayer, stock)
    if stock.forward is nn.Linear.forward:
        bases = (SparseLinear, stock)
    elif issubclass(stock, conv1d_class()) and stock.forward is conv1d_class().forward:
        bases = (_Transposed, stock)
    return type(f"Sparse{stock.__name__}", bases, {"_stock": stock, "__module__": __name__})


def _stock_class(layer: nn.Module) -> type[nn.Module]:
    return getattr(type(layer), "_stock", nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d)


def _blank(stock: Any) -> SparseLayer:
    return object.__new__(sparse_class(stock))


def _warn_of_own_forward(layer: nn.Module) -> None:
    kind = _stock_class(layer) if isinstance(layer, SparseLayer) else type(layer)
    if all(kind.forward is not getattr(stock, "forward", None) for stock in (nn.Linear, nn.Conv2d, conv1d_class())):
        warnings.warn(
            f"from_dense takes only the weights of a {kind.__name__}, whose own forward may give another answer. "
            "gapless.sparse.prune and gapless.accelerate keep that forward.",
            stacklevel=3,
        )


def _checked_activation(activation: str | None) -> str | None:
    if activation not in spmm.ACTIVATIONS:
        raise ValueError(
            f"there is no activation {activation!r}. Choose from {', '.join(map(repr, spmm.ACTIVATIONS))}."
        )
    return activation


def hold(module: nn.Module, name: str, slot: Slot, values: nn.Parameter) -> None:
    """Puts a sparse weight in the place of the parameter `name`."""
    own_parameters(module)[name] = values
    vars(module)["_slots"] = vars(module).get("_slots", {}) | {name: slot}
    slot.users.append((module, name))


def release(module: Any, name: str, weight: nn.Parameter) -> None:
    """The reverse of `hold`. With its last sparse weight, a module is of its stock class again."""
    own_parameters(module)[name] = weight
    vars(module)["_slots"] = {key: slot for key, slot in module._slots.items() if key != name}
    if not module._slots:
        module.__class__ = _stock_class(module)
        del vars(module)["_slots"]


def _rename_parameter(module: nn.Module, old: str, new: str, value: nn.Parameter) -> None:
    """Keeps the order of the parameters, which optimisers' checkpoints rely on."""
    parameters = own_parameters(module)
    renamed = {(new if key == old else key): tensor for key, tensor in parameters.items()} | {new: value}
    parameters.clear()
    parameters.update(renamed)


def _finish(
    layer: Any,
    cls: type,
    frame: Frame,
    pattern: Pattern,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    trained: bool,
) -> Any:
    """Turns a stock layer on the meta device into a sparse one."""
    layer.__class__, layer.activation = cls, _checked_activation(activation)
    hold(layer, "weight", Slot(frame, pattern), new_parameter(values, pattern, frame, trained))
    with torch.inference_mode(False):
        frozen = isinstance(bias, nn.Parameter) and not bias.requires_grad
        layer.bias = None if bias is None else nn.Parameter(bias.detach().clone(), not frozen)
    return layer
