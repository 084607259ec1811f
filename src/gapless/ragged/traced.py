"""A batch made by `from_packed` inside `torch.compile`: a plain object that the compiler traces through.

Its offsets are a tensor of the graph, so new lengths need no new graph. It has rules for what a Transformer
does. Any other op breaks the graph and goes on eagerly with a real `RaggedTensor`, so the answer is the same.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels import segment
from ..kernels.attention import attention
from ..kernels.dropout import dropout
from ..kernels.offsets import checked
from ..kernels.operator import PER_TOKEN, Operator, cast_as_autocast
from ..torch_private import never_compiled
from .dispatch import Op, name_of
from .form import BATCH, STATIC, Form
from .layout import Layout
from .rules.pointwise import ELEMENTWISE
from .tensor import mark, stored
from .trees import mapped

validated = Operator(
    "checked_offsets(Tensor offsets, SymInt total) -> Tensor",
    lambda offsets, total: checked(offsets, total).tensor.clone(),
    lambda offsets, total: offsets.new_empty(offsets.shape, dtype=torch.int64),
)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: _call(name, lambda x, *rest: getattr(x, name)(*rest), (self, *args), {})


class Traced:
    """`dims` is as in `Form`, with one ragged axis."""

    is_nested = False

    def __init__(self, values: torch.Tensor, offsets: torch.Tensor, dims: tuple[int, ...]) -> None:
        self._values, self._offsets, self._dims = values, offsets, dims
        self.dtype, self.device, self.ndim = values.dtype, values.device, len(dims)

    @classmethod
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _call(op.__name__, op, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _RULES:
            return lambda *args, **kwargs: _call(name, getattr(torch.Tensor, name), (self, *args), kwargs)
        return _eagerly(getattr, (self, name), {})

    def values(self) -> torch.Tensor:
        return self._values

    def offsets(self) -> torch.Tensor:
        return self._offsets.to(self.device)

    def lengths(self) -> torch.Tensor:
        return self.offsets().diff()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        sizes = [
            self._offsets.size(0) - 1
            if kind == BATCH
            else self._values.size(self._held(d))
            if kind == STATIC
            else _Size(self)
            for d, kind in enumerate(self._dims)
        ]
        return tuple(sizes) if dim is None else sizes[dim]

    @property
    def shape(self) -> Any:
        return self.size()

    def _held(self, dim: int) -> int:
        return 1 + sum(kind == STATIC for kind in self._dims[:dim])

    def _tail(self) -> int:
        return self.ndim - 1 - max(self._dims.index(BATCH), self._dims.index(0))

    def _with(self, values: torch.Tensor) -> "Traced":
        """Values that differ at most in their last dims."""
        more = values.dim() - self._values.dim()
        return Traced(values, self._offsets, self._dims[: self.ndim + min(more, 0)] + (STATIC,) * max(more, 0))


def _size_operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: _eagerly(lambda size, *rest: getattr(size, name)(*rest), (self, *args), {})


class _Size:
    """The size of the ragged dim. Views pass it through; any other use reads the lengths, which breaks the graph."""

    def __init__(self, of: Traced) -> None:
        self.of = of

    @classmethod
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _eagerly(op, args, kwargs or {})

    __hash__ = object.__hash__


_SHARED_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv floordiv mod pow neg eq ne lt le gt ge bool"
_SIZE_OPERATORS = f"{_SHARED_OPERATORS} index int float"
_BATCH_OPERATORS = f"{_SHARED_OPERATORS} matmul rmatmul and or xor invert abs getitem setitem len iter iadd isub imul"
for _name in _SIZE_OPERATORS.split():
    setattr(_Size, f"__{_name}__", _size_operator(f"__{_name}__"))
for _name in _BATCH_OPERATORS.split():
    setattr(Traced, f"__{_name}__", _operator(f"__{_name}__"))


def _real(leaf: Any) -> Any:
    if isinstance(leaf, _Size):
        return _real(leaf.of).size(leaf.of._dims.index(0))
    if isinstance(leaf, Traced):
        return mark(stored(leaf._values), Form(Layout.of(checked(leaf._offsets).lengths), leaf._dims))
    return leaf


@never_compiled
def _eagerly(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*mapped(_real, args), **mapped(_real, kwargs))


def _call(name: str, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(name) if torch.compiler.is_compiling() and args and "out" not in kwargs else None
    result = None if rule is None else rule(op, *args, **kwargs)
    return _eagerly(op, args, kwargs) if result is None else result


# A rule returns None for arguments that it does not cover.


def _pointwise(op: Op, *args: Any, **kwargs: Any) -> Traced | None:
    batches = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced)]
    if not batches:
        return None
    like, plain = batches[0], []
    for x in (*args, *kwargs.values()):
        if isinstance(x, Traced):
            if x._offsets is not like._offsets or x._dims != like._dims:
                return None
            x = x._values
        elif isinstance(x, _Size) or (isinstance(x, torch.Tensor) and x.dim() > like._tail()):
            return None
        plain.append(x)
    result = op(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
    return like._with(result) if isinstance(result, torch.Tensor) else None


def _per_token(tail: Callable[..., int]) -> Callable[..., Traced | None]:
    def rule(op: Op, x: Any, *args: Any, **kwargs: Any) -> Traced | None:
        others = any(isinstance(other, Traced | _Size) for other in (*args, *kwargs.values()))
        if not isinstance(x, Traced) or others or x._tail() < tail(*args, **kwargs):
            return None
        return x._with(op(x._values, *args, **kwargs))

    return rule


def _dropout(op: Op, x: Traced, p: float = 0.5, training: bool = True, inplace: bool = False) -> Traced | None:
    if op is not F.dropout or inplace:
        return None
    return x._with(dropout(x._values, p)) if training and p else x


def _transpose(op: Op, x: Traced, dim0: int, dim1: int) -> Traced | None:
    dims, (low, high) = list(x._dims), sorted((range(x.ndim)[dim0], range(x.ndim)[dim1]))
    if STATIC in dims[low + 1 : high] or dims[low] == dims[high]:
        return None
    dims[low], dims[high] = dims[high], dims[low]
    return Traced(x._values, x._offsets, tuple(dims))


def _view(op: Op, x: Traced, *sizes: Any) -> Traced | None:
    """Splits or merges the dims after `(batch, length)`."""
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    if x._dims[:2] != (BATCH, 0) or len(sizes) < 2 or any(isinstance(n, _Size) for n in (sizes[0], *sizes[2:])):
        return None
    if not (isinstance(sizes[1], _Size) and sizes[1].of._offsets is x._offsets and sizes[0] == x.size(0)):
        return None
    return x._with(x._values.flatten(1).unflatten(1, sizes[2:])) if len(sizes) > 2 and x._tail() else None


def _pool(op: Op, x: Traced, dim: Any = None, *others: Any, **options: Any) -> torch.Tensor | None:
    if others or options or not isinstance(dim, int) or x.ndim != 3 or x._dims[dim] != 0 or not x._tail():
        return None
    return segment.reduce(x._values, x._offsets, op.__name__) if x.dtype.is_floating_point else None


def _attend(q: Any, k: Any, v: Any, dims: tuple[int, ...], project: Callable[..., Any], **options: Any) -> Any:
    if not all(isinstance(x, Traced) and x._dims == dims for x in (q, k, v)) or k._offsets is not v._offsets:
        return None
    query, key, value = cast_as_autocast(*(project(n, x._values) for n, x in enumerate((q, k, v))))
    return attention(query, key, value, q._offsets, k._offsets, **options)


def _scaled_dot_product_attention(
    op: Op,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Traced | None:
    if attn_mask is not None or not (options.get("enable_gqa") or q.size(1) == k.size(1) == v.size(1)):
        return None
    settings = {"scale": options.get("scale"), "causal": is_causal, "dropout": dropout_p}
    mixed = _attend(q, k, v, (BATCH, STATIC, 0, STATIC), lambda _, values: values, **settings)
    return None if mixed is None else q._with(mixed)


def _multi_head_attention(op: Op, q: Any, k: Any, v: Any, _: int, heads: int, *parameters: Any, **options: Any) -> Any:
    weight, bias, bias_k, _bias_v, add_zero_attn, p, out_weight, out_bias = parameters
    unusual = ("key_padding_mask", "static_k", "static_v", "q_proj_weight", *["attn_mask"] * (not options["is_causal"]))
    if (
        bias_k is not None
        or add_zero_attn
        or options["need_weights"]
        or any(options.get(n) is not None for n in unusual)
    ):
        return None

    def project(n: int, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, weight.chunk(3)[n], None if bias is None else bias.chunk(3)[n]).unflatten(
            1, (heads, -1)
        )

    mixed = _attend(q, k, v, (0, BATCH, STATIC), project, causal=options["is_causal"], dropout=p * options["training"])
    return None if mixed is None else (q._with(F.linear(mixed.flatten(1), out_weight, out_bias)), None)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys({name_of(op) for op in ELEMENTWISE if op.__name__ != "__get__"} | {"relu"}, _pointwise),
    **dict.fromkeys(
        ("embedding", "to", "float", "double", "contiguous", "clone", "detach"), _per_token(lambda *a, **k: 0)
    ),
    **dict.fromkeys(("layer_norm", "rms_norm"), _per_token(lambda normalized_shape, *a, **k: len(normalized_shape))),
    **dict.fromkeys(("linear", *map(name_of, PER_TOKEN)), _per_token(lambda *a, **k: 1)),
    "dropout": _dropout,
    "transpose": _transpose,
    "view": _view,
    "reshape": _view,
    "sum": _pool,
    "mean": _pool,
    "scaled_dot_product_attention": _scaled_dot_product_attention,
    "multi_head_attention_forward": _multi_head_attention,
}
