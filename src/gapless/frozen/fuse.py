"""Makes fewer steps: joins formulas, moves their ops into the epilogues of products, and joins products."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..kernels.epilogue import ACTIVATIONS
from ..kernels.linear import Weights
from ..kernels.rowwise import Formula, apply
from .graph import Node
from .lowering import Shared
from .steps import Attention, Export, Import, Kernel, Map, Product, Read, Step, TorchOp, Weighing
from .views import Buffer, contiguous_strides
from .weights import Sparse

_LARGEST_FORMULA = 300  # parts, which bounds the time to compile it
_ANY = Formula("any")
_CUBIC = [
    apply(
        "mul",
        apply("add", _ANY, apply("mul", apply("mul", apply("mul", _ANY, _ANY), _ANY), 0.044715)),
        math.sqrt(2 / math.pi),
    ),
    apply("mul", apply("mul", _ANY, 0.7978845608), apply("add", apply("mul", apply("mul", _ANY, 0.044715), _ANY), 1)),
]
# Activations as models spell them out.
_SPELLINGS = [
    *((apply("mul", apply("mul", _ANY, 0.5), apply("add", apply("tanh", x), 1)), "gelu_tanh") for x in _CUBIC),
    (apply("mul", _ANY, apply("sigmoid", _ANY)), "silu"),
]


def fuse(steps: list[Step], wanted: Sequence[Node], shared: Shared) -> list[Step]:
    """`wanted` are the outputs and the checks."""
    steps = _used(steps, wanted)
    steps = _join_formulas(steps)
    steps = _fill_epilogues(steps)
    return _join_products(steps, shared)


def written_by(step: Step) -> Buffer | Node:
    if isinstance(step, TorchOp | Export):
        return step.node
    assert isinstance(step, Kernel | Import)
    return step.out


def _used(steps: list[Step], wanted: Sequence[Node]) -> list[Step]:
    """A rule that gives up may leave steps behind."""
    needed: set[Any] = set(wanted)
    kept = []
    for step in reversed(steps):
        if written_by(step) in needed:
            kept.append(step)
            needed.update(step.reads())
            if isinstance(step, Attention):
                needed.add(step.mask.bias)
    return kept[::-1]


def _readers(steps: list[Step]) -> dict[Any, list[Step]]:
    found: dict[Any, list[Step]] = defaultdict(list)
    for step in steps:
        for x in set(step.reads()):
            found[x].append(step)
    return found


def _join_formulas(steps: list[Step]) -> list[Step]:
    """From the last one back, so that a result that several formulas read finds them joined already."""
    readers, gone = _readers(steps), set()
    for step in reversed(steps):
        if not isinstance(step, Map) or step.pool or len(readers[step.out]) != 1:
            continue
        reader = readers[step.out][0]
        if isinstance(reader, Map) and (formula := _inlined(step, reader)):
            reader.formula = formula
            gone.add(step)
            for x in set(step.reads()):
                readers[x] = list({reader, *readers[x]} - {step})
    for step in steps:
        if isinstance(step, Map):
            step.formula = step.formula.rewritten(_named)
    return [step for step in steps if step not in gone]


def _inlined(step: Map, reader: Map) -> Formula | None:
    """The reader's formula, with the step's in place of each read of its result."""
    if step.shape[:-1] != reader.shape[:-1] or (reader.pool and not step.formula.is_pointwise):
        return None
    if step.out.dtype != torch.float32 and step.formula.op == "read":  # a cast, whose rounding is wanted
        return None
    outer, width, replacements = tuple(contiguous_strides(step.shape)[:-1]), step.shape[-1], {}
    for read in reader.formula.reads():
        if read.buffer is not step.out:
            continue
        is_same_row = read.index is None and step.out.space == (
            reader.pool[1].space if reader.pool else reader.out.space
        )
        if not is_same_row or read.strides[:-1] != outer or (outer and read.offset >= width):
            return None
        if read.offset == 0 and (read.strides[-1] == 1 or width == 1):
            replacements[read] = step.formula
        elif read.strides[-1] == 1 and width > 1 and step.formula.is_pointwise:
            replacements[read] = _shifted(step.formula, read.offset)
        else:
            return None
        if width == 1 and not _is_uniform(step.formula):
            return None
    formula = reader.formula.rewritten(lambda x: replacements.get(x.value, x) if x.op == "read" else x)
    return formula if sum(1 for _ in formula.parts()) <= _LARGEST_FORMULA else None


def _is_uniform(formula: Formula) -> bool:
    """Whether it has one value all along the last dim."""
    if formula.op == "read":
        return formula.value.strides[-1] == 0
    return formula.op in ("sum", "amax") or all(map(_is_uniform, formula.operands))


def _shifted(formula: Formula, cells: int) -> Formula:
    def shift(x: Formula) -> Formula:
        if x.op != "read":
            return x
        return x._replace(value=dataclasses.replace(x.value, offset=x.value.offset + cells * x.value.strides[-1]))

    return formula.rewritten(shift)


def _named(formula: Formula) -> Formula:
    for spelling, name in _SPELLINGS:
        if (found := _match(spelling, formula, None)) is not None:
            return apply(name, found)
    return formula


def _match(pattern: Formula, formula: Formula, bound: Formula | None) -> Formula | None:
    """What stands for `_ANY`, which must be `bound` if that is given. A pattern ends in `_ANY` or in numbers."""
    if pattern is _ANY:
        return formula if bound in (None, formula) else None
    if pattern.op != formula.op:
        return None
    if pattern.op == "number":
        return bound if math.isclose(pattern.value, formula.value, rel_tol=1e-7) else None
    for operands in _orders(formula):
        found = bound
        for n, (part, operand) in enumerate(zip(pattern.operands, operands, strict=True)):
            found = _match(part, operand, found) if found is not None or n == 0 else None
        if found is not None:
            return found
    return None


def _orders(formula: Formula) -> Iterator[tuple[Formula, ...]]:
    yield formula.operands
    if formula.op in ("add", "mul"):
        yield formula.operands[::-1]


def _fill_epilogues(steps: list[Step]) -> list[Step]:
    """A product moves to the place of the formula that reads it, where any gate or residual is ready."""
    readers, found = _readers(steps), list[Step]()
    products = {step.out: step for step in steps if isinstance(step, Weighing)}
    for step in steps:
        if not isinstance(step, Map) or step.pool:
            found.append(step)
            continue
        is_changed = True
        while is_changed:
            is_changed = False
            for read in step.formula.reads():
                product = products.get(read.buffer)
                if (
                    product
                    and readers[read.buffer] == [step]
                    and (operands := _absorb(product, step, read)) is not None
                ):
                    for buffer in operands:
                        readers[buffer] = [*readers[buffer], product]
                    if operands:
                        found.remove(product)
                        found.append(product)
                    is_changed = True
                    break
        last = step.formula.value.buffer if step.formula.op == "read" else None
        if last in products and readers[last] == [step] and _is_whole(step.formula.value, step):
            products[last].out = step.out
            products[step.out] = products.pop(last)
        else:
            found.append(step)
    return found


def _is_whole(read: Read, step: Map) -> bool:
    """Whether it reads a buffer like the step's result, cell for cell."""
    is_alike = (read.buffer.space, read.buffer.width, read.buffer.dtype) == (
        step.out.space,
        step.out.width,
        step.out.dtype,
    )
    is_in_order = step.out.width == 1 or list(read.strides) == contiguous_strides(step.shape)
    return is_alike and is_in_order and read.offset == 0 and read.index is None


def _absorb(product: Weighing, step: Map, read: Read) -> list[Buffer] | None:
    """Moves the one op that uses the product's result into its epilogue. Returns the buffers that it now reads too."""
    leaf = Formula("read", (), read)
    users = {x for x in step.formula.parts() if leaf in x.operands}
    is_only_read = [x for x in step.formula.reads() if x.buffer is read.buffer] == [read]
    if len(users) != 1 or not is_only_read or not _is_whole(read, step):
        return None
    user, epilogue, added = users.pop(), product.epilogue, []
    other = next((x for x in user.operands if x != leaf), None)
    vector = None if other is None else _vector(other, step)
    if user.op in ACTIVATIONS and not any(epilogue):
        product.epilogue = epilogue._replace(activation=user.op)
    elif user.op in ACTIVATIONS and not epilogue.last:
        product.epilogue = epilogue._replace(last=user.op)
    elif user.op not in ("add", "mul") or other is None or epilogue.last:
        return None
    elif vector is not None and not any(epilogue):
        _scale(product, vector) if user.op == "mul" else _shift(product, vector)
    elif other.op != "read" or not _is_whole(other.value, step) or epilogue.residual:
        return None
    elif user.op == "add" or not epilogue.gate:
        product.epilogue = epilogue._replace(residual=True) if user.op == "add" else epilogue._replace(gate=True)
        added = [other.value.buffer]
        product.operands += (other.value.buffer,)
    else:
        return None
    step.formula = _replaced(step.formula, user, leaf)
    return added


def _replaced(formula: Formula, old: Formula, new: Formula) -> Formula:
    if formula == old:
        return new
    return formula._replace(operands=tuple(_replaced(x, old, new) for x in formula.operands))


def _vector(formula: Formula, step: Map) -> torch.Tensor | None:
    """A finite constant's value for each column."""
    if formula.op == "number":
        found = torch.full((step.out.width,), formula.value, dtype=torch.float32)
    elif formula.op == "read" and formula.value.buffer.constant is not None and formula.value.index is None:
        constant = formula.value.buffer.constant
        if formula.value.offset:
            return None
        found = constant.as_strided(step.shape, formula.value.strides, constant.storage_offset()).float().flatten()
    else:
        return None
    return found.contiguous() if found.isfinite().all() else None


def _scale(product: Weighing, vector: torch.Tensor) -> None:
    if product.bias is not None:
        product.bias = (product.bias * vector).to(product.out.dtype)
    if isinstance(product, Product) and isinstance(matrix := product.matrices[0], Sparse):
        scaled = matrix.data * vector[torch.from_numpy(matrix.pattern.row_of_each())]
        product.matrices = [matrix._replace(data=scaled.to(matrix.data.dtype))]
    else:
        product.scale = vector if product.scale is None else product.scale * vector


def _shift(product: Weighing, vector: torch.Tensor) -> None:
    product.bias = (vector if product.bias is None else product.bias + vector).to(product.out.dtype)


def _join_products(steps: list[Step], shared: Shared) -> list[Step]:
    """Those of one input, such as attention's queries, keys and values, become one launch."""
    alike: dict[Any, list[Product]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Product) and step.window is None and not step.operands and step.out.width % 2 == 0:
            matrix = step.matrices[0]
            if matrix.shape.groups == 1 and (not isinstance(matrix, Weights) or matrix.format.is_packed):
                kind = None if isinstance(matrix, Sparse) else matrix.format
                alike[step.x, step.offset, step.epilogue, matrix.shape.depth, kind].append(step)
    joined: dict[Step, Step | None] = {}
    for first, *others in alike.values():
        # Farther apart, as the keys that a decoder's layers take from an encoder are, they would all be kept at once.
        others = [step for step in others if steps.index(step) - steps.index(first) <= 8]
        if others:
            joined |= {first: _joined([first, *others], shared)} | dict.fromkeys(others)
    return [new for step in steps if (new := joined.get(step, step)) is not None]


def _joined(products: list[Product], shared: Shared) -> Product:
    first, column = products[0], 0
    out = Buffer(first.out.space, sum(step.out.width for step in products), first.out.dtype)
    for step in products:
        step.out.whole, step.out.column = out, column
        column += step.out.width
    vectors: dict[str, Any] = {}
    for name, neutral, dtype in (("bias", 0.0, out.dtype), ("scale", 1.0, torch.float32)):
        given = [(getattr(step, name), step.out.width) for step in products]
        if any(x is not None for x, _ in given):
            vectors[name] = torch.cat([torch.full((n,), neutral, dtype=dtype) if x is None else x for x, n in given])
    matrices = [step.matrices[0] for step in products]
    if isinstance(matrices[0], Sparse):  # one pattern, so that the tokens are transposed once
        key = tuple(id(matrix.data) for matrix in matrices)
        if key not in shared:
            shared[key] = Sparse.of(torch.cat([matrix.unpacked() for matrix in matrices], 1)), matrices
        matrices = [shared[key][0]]
    return Product(out, first.x, first.offset, None, matrices, epilogue=first.epilogue, **vectors)
