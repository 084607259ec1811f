"""Ops on each row alone, written as formulas. `fuse` then joins those that follow each other."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...kernels.linear import DTYPES
from ...kernels.rowwise import Formula, apply
from ..frame import Frame, Unaligned, table_read
from ..graph import Node
from ..lowering import RULES, Lowering, Rule, rule
from ..steps import Import, Read
from ..views import View, run_of

Operand = Formula | float
_MOST_PARTS = 8  # of a concatenation: each has a loop of its own


def formula_rule(names: str) -> Callable[[Rule], Rule]:
    """For a rule that gives a float, and may raise `Unaligned`."""

    def register(function: Rule) -> Rule:
        def lower(low: Lowering, node: Node, /, *args: Any, **kwargs: Any) -> View | None:
            try:
                return function(low, node, *args, **kwargs) if node.dtype in DTYPES else None
            except Unaligned:
                return None

        rule(names)(lower)
        return function

    return register


def _scaled(x: Operand, alpha: Any) -> Operand:
    if not isinstance(alpha, int | float):
        raise Unaligned
    return x if alpha == 1 else apply("mul", x, alpha)


def _clamp(x: Formula, low: Operand | None = None, high: Operand | None = None) -> Formula:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _divide(a: Formula, b: Formula, rounding_mode: str | None = None) -> Formula:
    if rounding_mode:
        raise Unaligned
    return apply("div", a, b)


def _power(x: Formula, exponent: Formula) -> Formula:
    square = apply("mul", x, x)
    powers = {
        1: x,
        2: square,
        3: apply("mul", square, x),
        0.5: apply("sqrt", x),
        -0.5: _rsqrt(x),
        -1: apply("div", 1, x),
    }
    if exponent.op != "number" or exponent.value not in powers:
        raise Unaligned
    return powers[exponent.value]


def _rsqrt(x: Formula) -> Formula:
    return apply("div", 1, apply("sqrt", x))


def _hard_sigmoid(x: Formula) -> Formula:
    return apply("div", _clamp(apply("add", x, 3), 0, 6), 6)


POINTWISE: dict[str, Callable[..., Formula]] = {
    **{
        name: functools.partial(apply, name)
        for name in ["mul", "neg", "abs", "sqrt", "exp", "tanh", "sigmoid", "relu", "silu"]
    },
    **{name: functools.partial(apply, name) for name in ["maximum", "minimum", "where"]},
    "add": lambda a, b, *rest, alpha=1: apply("add", a, _scaled(b, rest[0].value if rest else alpha)),
    "sub": lambda a, b, *rest, alpha=1: apply("sub", a, _scaled(b, rest[0].value if rest else alpha)),
    "rsub": lambda a, b, *rest, alpha=1: apply("sub", b, _scaled(a, rest[0].value if rest else alpha)),
    "multiply": functools.partial(apply, "mul"),
    "div": _divide,
    "pow": _power,
    "square": lambda x: apply("mul", x, x),
    "rsqrt": _rsqrt,
    "reciprocal": lambda x: apply("div", 1, x),
    "gelu": lambda x, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: apply("mul", x, _hard_sigmoid(x)),
    "leaky_relu": lambda x, slope: apply("add", apply("relu", x), apply("mul", apply("minimum", x, 0), slope)),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
}


@formula_rule(" ".join(POINTWISE))
def pointwise(low: Lowering, node: Node, *args: Any, **kwargs: Any) -> View | None:
    if not args[1:] and node.name == "where":
        return None
    frame = Frame(low, node.shape, args)
    operands = [None if x is None else frame.read(x) for x in args]
    return frame.result(POINTWISE[node.name](*operands, **kwargs), node.dtype)


@formula_rule("to")
def convert(low: Lowering, node: Node, x: Node, *_: Any) -> View | None:
    frame = Frame(low, node.shape, [x])
    return frame.result(frame.read(x), node.dtype)


def mean(x: Formula, size: int) -> Formula:
    return apply("div", Formula("sum", (x,), size), size)


def _affine(frame: Frame, x: Formula, weight: Node | None, bias: Node | None) -> Formula:
    x = x if weight is None else apply("mul", x, frame.read(weight))
    return x if bias is None else apply("add", x, frame.read(bias))


def _along_last(low: Lowering, x: Node, count: int) -> tuple[Frame, Formula]:
    """For a norm, which is worth a kernel even if torch has made its input."""
    last = len(x.shape) - 1
    view = low.views.get(x)
    if count != 1 or x.dtype not in DTYPES:
        raise Unaligned
    if view is None or view.columns([last]) is None:
        view = low.arranged(x, range(last), [last], in_order=False)
    if view is None:
        raise Unaligned
    frame = Frame(low, x.shape, [view], last)
    return frame, frame.read_view(view)


@formula_rule("layer_norm")
def layer_norm(
    low: Lowering, node: Node, x: Node, shape: Any, weight: Node | None, bias: Node | None, eps: float, _: bool
) -> View:
    frame, value = _along_last(low, x, len(shape))
    centred = apply("sub", value, mean(value, frame.shape[-1]))
    variance = mean(apply("mul", centred, centred), frame.shape[-1])
    return frame.result(
        _affine(frame, apply("mul", centred, _rsqrt(apply("add", variance, eps))), weight, bias), node.dtype
    )


@formula_rule("rms_norm")
def rms_norm(low: Lowering, node: Node, x: Node, shape: Any, weight: Node | None, eps: float | None) -> View | None:
    if eps is None and x.dtype != torch.float32:
        return None
    frame, value = _along_last(low, x, len(shape))
    square = apply(
        "add", mean(apply("mul", value, value), frame.shape[-1]), torch.finfo(x.dtype).eps if eps is None else eps
    )
    return frame.result(_affine(frame, apply("mul", value, _rsqrt(square)), weight, None), node.dtype)


@formula_rule("softmax")
def softmax(low: Lowering, node: Node, x: Node, dim: int, _: Any) -> View:
    frame = Frame(low, x.shape, [x], dim % len(x.shape))
    value, size = frame.read(x), frame.shape[-1]
    weight = apply("exp", apply("sub", value, Formula("amax", (value,), size)))
    return frame.result(apply("div", weight, Formula("sum", (weight,), size)), node.dtype)


@formula_rule("batch_norm")
def batch_norm(
    low: Lowering,
    node: Node,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    centre: Any,
    variance: Any,
    is_training: bool,
    *rest: Any,
) -> View | None:
    """A scale and a shift, which `fuse` moves into the product before it."""
    given = [None if each is None else low.constant(each) for each in (weight, bias, centre, variance)]
    if is_training or any(
        value is None and each is not None for value, each in zip(given, node.args[1:], strict=False)
    ):
        return None
    weight, bias, centre, variance = (None if value is None else value.double() for value in given)
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - centre * scale
    frame, shape = Frame(low, x.shape, [x]), (len(scale), *[1] * (len(x.shape) - 2))
    nodes = [Node(None, shape=shape, dtype=torch.float32, constant=each.float().view(shape)) for each in (scale, shift)]
    for each in nodes:
        low.add(each)
    return frame.result(_affine(frame, frame.read(x), *nodes), node.dtype)


@formula_rule("glu")
def glu(low: Lowering, node: Node, x: Node, dim: int) -> View | None:
    halves = [RULES["narrow"](low, node, x, dim, start, None) for start in (0, node.shape[dim])]
    if halves[0] is None or halves[1] is None:
        return None
    frame = Frame(low, node.shape, halves)
    return frame.result(
        apply("mul", frame.read_view(halves[0]), apply("sigmoid", frame.read_view(halves[1]))), node.dtype
    )


@formula_rule("cat concat concatenate stack")
def cat(low: Lowering, node: Node, parts: list[Node], dim: int) -> View | None:
    """Along columns, as a rotary embedding's is."""
    dim %= len(node.shape)
    if type(node.shape[dim]) is not int or not all(x in low.views for x in parts) or len(parts) > _MOST_PARTS:
        return None
    views, sizes = [], []
    for x in parts:  # each as if it were as wide as the result, of which it fills its own columns
        view = low.views[x]
        if node.name == "stack":
            view = view._replace(dims=(*view.dims[:dim], (), *view.dims[dim:]))
        columns = view.columns([dim])
        if columns is None or len(columns) > 1:
            return None
        views.append(view.with_dim(dim, run_of(node.shape[dim], columns[0].stride if columns else 0)))
        sizes.append(columns[0].size if columns else 1)
    frame, formula, start = Frame(low, node.shape, views, dim), None, 0
    for size, view in zip(sizes, views, strict=True):
        read: Read = frame.read_view(view).value
        shifted = Formula("read", (), dataclasses.replace(read, offset=read.offset - start * read.strides[-1]))
        formula = shifted if formula is None else Formula("cat", (formula, shifted), start)
        start += size
    assert formula is not None
    return frame.result(formula, node.dtype)


@formula_rule("embedding")
def embedding(low: Lowering, node: Node, weight: Node, ids: Node, *_: Any) -> View | None:
    table, rank = low.table(weight), len(ids.shape)
    if table is None or not table.numel():
        return None
    view = low.views.get(ids)
    if view is None:
        view = low.imported(
            ids, ids.shape, ids.shape, low.row_order(ids.shape, range(rank)), [], torch.int64, len(table)
        )
    else:  # a ragged input
        step = next(step for step in low.steps if isinstance(step, Import) and step.out is view.buffer)
        if step.out.width != 1 or step.out.dtype != torch.int64 or not view.has_rows_in(range(rank), False):
            return None
        step.limit = min(step.limit or len(table), len(table))
    out = low.mapped(table_read(table, view.buffer), (table.size(1),), view.buffer.space, node.dtype)
    return View(out, (*view.dims, run_of(out.width)))
