"""Writes a kernel's Triton source. Each component is a tile of its own, and each coefficient a constant in the code.

Tiles are flat, `rows * lanes` long. With two dims, Triton would lay out strided and contiguous loads differently, and
pass each through shared memory.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....jit.gpu import power_of_two
from ..plan import RECEIVER, SAMPLE, SENDER, SHARED, Block, Contraction, Path
from .jobs import Job, Piece, View

_EDGES = ("order", "keys", "others", "starts")
Values = Callable[[int], str]  # the variable that holds each component of a factor


class _Index(NamedTuple):
    first: str  # in the tile
    size: int


def rows_together(jobs: list[Job]) -> int:
    """Neighbouring programs run all the jobs on this many rows, while those are in cache."""
    return max(job.rows for job in jobs)


def slots(job: Job, jobs: list[Job]) -> int:
    """Its programs among those neighbours."""
    return job.instances * (1 if job.held == SHARED else rows_together(jobs) // job.rows)


def kernel_source(contraction: Contraction, jobs: list[Job]) -> str:
    """`contraction` takes `samples`, and `held`: the rows of that kind, or for shared results the partial sums."""
    parameters = {f"result{n}": "" for n in range(len(contraction.results))}
    for n in range(len(contraction.operands)):
        parameters |= {f"operand{n}": "", f"step{n}": ": tl.int64"}
    parameters |= dict.fromkeys(_EDGES * contraction.on_graph, "") | dict.fromkeys(("samples", "held"), ": tl.int64")
    parameters |= dict.fromkeys(("WIDE", "PRECISION", "ROWS"), ": tl.constexpr")
    declared, passed = ", ".join(name + kind for name, kind in parameters.items()), ", ".join(parameters)
    total, first = sum(slots(job, jobs) for job in jobs), 0
    functions, main = [], [f"def contraction({declared}):", f"    slot = tl.program_id(0) % {total}"]
    main.append(f"    number = (tl.program_id(0) // {total}).to(tl.int64)")
    for n, job in enumerate(jobs):
        body = _Writer(contraction, job).write(slots(job, jobs) // job.instances)
        functions.append("\n".join(["@triton.jit", f"def job{n}(number, slot, {declared}):", *body]))
        main += [f"    if (slot >= {first}) & (slot < {first + slots(job, jobs)}):"]
        main += [f"        job{n}(number, slot - {first}, {passed})"]
        first += slots(job, jobs)
    return "\n\n\n".join([*functions, "\n".join(main)]) + "\n"


class _Code:
    """The lines of a function's body."""

    def __init__(self) -> None:
        self.lines, self._known = list[str](), ChainMap[str, str]()

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._known.maps) + text)

    def value(self, expression: str) -> str:
        """The variable that holds it. An expression is computed once in a scope."""
        if expression not in self._known:
            self._known[expression] = self.variable(expression)
        return self._known[expression]

    def variable(self, expression: str) -> str:
        name = f"t{len(self.lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, bounds: str) -> Iterator[str]:
        name = f"n{len(self.lines)}"
        self.line(f"for {name} in range({bounds}):")
        self._known = self._known.new_child()
        yield name
        self._known = self._known.parents


class _Writer(_Code):
    def __init__(self, contraction: Contraction, job: Job) -> None:
        super().__init__()
        self._contraction, self._job = contraction, job
        self._sums: dict[View, list[str]] = {}
        self._indices: dict[str, _Index] = {}  # u, v and w
        self._rows: dict[str, str] = {}  # of each kind, for the samples that the tile is at
        self._height = f"({job.rows} * ROWS)"
        self._flat, self._square = f"({self._height} * {job.lanes},)", f"({self._height}, {job.lanes})"

    def write(self, parts: int) -> list[str]:
        job, instance = self._job, self.value(f"slot // {parts}")
        self._tile = self.value(f"{instance} % {job.tiles('u')}")
        for index, size in job.spread.items():
            self._indices[index] = _Index(self.value(f"{instance} % {job.tiles(index)} * {job.step(index)}"), size)
            instance = self.value(f"{instance} // {job.tiles(index)}")
        place = self.value(f"tl.arange(0, {self._height} * {job.lanes})")
        self._lane, down = self.value(f"{place} % {job.lanes}"), self.value(f"{place} // {job.lanes}")
        row = self.value(f"(number * {parts} + slot % {parts}) * {self._height} + {down}")
        lasting = [view for view in job.views() if self._contraction.results[view.result].rows != SAMPLE]
        for view in lasting:
            self._declare(view)
        with self._samples(row, down):
            for n, piece in enumerate(job.pieces):
                self._piece(piece)
                later = {each.view(factor) for each in job.pieces[n + 1 :] for factor in each.wanted}
                for view in [view for view in self._sums if view not in lasting and view not in later]:
                    self._store(view, self._rows[SAMPLE], "samples", self._live)
        for view in lasting:
            self._store(view, "number" if job.held == SHARED else row, "held", self.value(f"{row} < held"))
        return self.lines

    @contextlib.contextmanager
    def _samples(self, row: str, down: str) -> Iterator[None]:
        """Inside, each row of the tile is at one sample. A node takes its edges in order, so its sum repeats."""
        held, at, stop = self._job.held, row, "samples"
        with contextlib.ExitStack() as loops:
            if held == SHARED:
                first = loops.enter_context(self.loop(f"number * {self._height}, samples, held * {self._height}"))
                at = self.value(f"{first} + {down}")
            elif held != SAMPLE:
                start, stop = (self.value(f"tl.load(starts + {row} + {n}, {row} < held, 0)") for n in (0, 1))
                at = self.value(f"{start} + {loops.enter_context(self.loop(f'0, tl.max({stop} - {start})'))}")
            self._live, self._rows = self.value(f"{at} < {stop}"), {SAMPLE: at}
            kinds = (SAMPLE, SENDER, RECEIVER) if held == SENDER else (SAMPLE, RECEIVER, SENDER)
            for kind, array in zip(kinds * self._contraction.on_graph, _EDGES, strict=False):
                is_own = kind == held != SAMPLE
                self._rows[kind] = row if is_own else self.value(f"tl.load({array} + {at}, {self._live}, 0)")
            yield

    def _piece(self, piece: Piece) -> None:
        path, job = piece.path, self._job
        for n in piece.wanted:
            self._declare(piece.view(n))
        with contextlib.ExitStack() as loops:
            for index, size in {"v": path.repeats, "w": path.mixed, "u": path.channels}.items():
                if index not in job.spread:
                    loop = self.loop(f"0, {size}, {job.step(index)}")
                    self._indices[index] = _Index(loops.enter_context(loop) if size > job.step(index) else "0", size)
            values: list[Values] = [functools.partial(self._load, path, n) for n in range(len(path.factors))]
            for n in piece.wanted:
                for component, value in (self._mixed if path.mixed else self._derivative)(path, n, values).items():
                    self.line(f"{self._sums[piece.view(n)][component]} += {value}")

    def _derivative(self, path: Path, by: int, values: list[Values]) -> dict[int, str]:
        """By Horner's rule. Scalars are innermost, so that the derivatives by the other factors share those sums."""
        blocks = [factor.block for factor in path.factors]
        others = [n for n in range(len(blocks)) if n != by and not (path.mixed and n == len(blocks) - 2)]
        others.sort(key=lambda n: (blocks[n].dim > 1, not (blocks[n].channel or blocks[n].mixed)))

        def horner(tree: Any, order: list[int]) -> str:
            if not order:
                return repr(tree) if others else f"({self._live} & {self._lanes('u')[1]}).to(WIDE) * {tree!r}"
            terms = (f"{values[order[0]](pick)} * {horner(branch, order[1:])}" for pick, branch in tree.items())
            return self.value(" + ".join(terms))

        return {pick: horner(tree, others) for pick, tree in path.terms.nested([by, *others]).items()}

    def _mixed(self, path: Path, by: int, values: list[Values]) -> dict[int, str]:
        """The other factors see the target pulled back through the matrix, as one more factor with their channels."""
        target = len(path.factors) - 1
        if by < target - 1:
            return self._derivative(path, by, [*values[:-1], lambda c: self._mix(path, values[target](c), "w")])
        inner = self._derivative(path, target, values)
        if by == target:
            return {component: self._mix(path, value, "u") for component, value in inner.items()}
        pairs = [(self._as_rows(value), self._as_rows(values[target](c))) for c, value in inner.items()]
        if self._is_dot(self._contraction.results[path.factors[by].result or 0].rows):
            return {0: " + ".join(_dot(f"tl.trans({a})", b) for a, b in pairs)}
        return {0: " + ".join(f"{a}[:, :, None] * {b}[:, None, :]" for a, b in pairs)}

    def _mix(self, path: Path, value: str, summed: str) -> str:
        """Times the matrix, over one of its indices."""
        block, source, _ = path.factors[-2]
        rows = self._contraction.operands[source or 0].rows
        if self._is_dot(rows):
            places, mask = self._matrix(block, transposed=summed == "w")
            mixed = _dot(self._as_rows(value), self.value(f"tl.load(operand{source} + {places}, {mask}, 0.0)"))
        else:
            places, mask = self._matrices(block, f"{self._rows[rows]} * step{source}", self._live)
            matrix = self.value(f"tl.load(operand{source} + {places}, {mask}, 0.0)")
            spread, axis = ("[:, :, None]", 1) if summed == "u" else ("[:, None, :]", 2)
            mixed = f"tl.sum({matrix} * {self._as_rows(value)}{spread}, {axis})"
        return self.value(f"tl.reshape({mixed}, {self._flat})")

    def _is_dot(self, rows: str) -> bool:
        return rows == SHARED and self._job.uses_dot

    def _as_rows(self, value: str) -> str:
        return self.value(f"tl.reshape({value}, {self._square})")

    def _matrix(self, block: Block, transposed: bool = False) -> tuple[str, str]:
        """The places and the mask of a `(u, w)` tile."""
        shapes = ("[None, :]", "[:, None]") if transposed else ("[:, None]", "[None, :]")
        (u, rows), (w, columns) = self._indices["u"], self._indices["w"]
        u, w = (self.value(f"{at} + tl.arange(0, {self._job.lanes}){s}") for at, s in zip((u, w), shapes, strict=True))
        return f"({self._start(block)} + {u} * {block.channel} + {w})", f"(({u} < {rows}) & ({w} < {columns}))"

    def _matrices(self, block: Block, start: str, live: str) -> tuple[str, str]:
        """The same with a matrix for each row."""
        first = self.value(f"tl.max({self._as_rows(f'tl.where({live}, {start}, -1)')}, 1)[:, None, None]")
        places, mask = self._matrix(block)
        return f"{first} + {places}[None, :, :]", f"({first} >= 0) & {mask}[None, :, :]"

    def _start(self, block: Block) -> str:
        return f"{block.offset} + {self._indices['v'].first} * {block.repeat}" if block.repeat else str(block.offset)

    def _lanes(self, index: str) -> tuple[str, str]:
        at = self.value(f"{self._indices[index].first} + {self._lane}")
        return at, self.value(f"{at} < {self._indices[index].size}")

    def _load(self, path: Path, factor: int, component: int) -> str:
        """A scalar is read by every lane."""
        block, source, _ = path.factors[factor]
        rows, (at, mask) = self._contraction.operands[source or 0].rows, self._lanes("w" if block.mixed else "u")
        row = (
            f"operand{source}" if rows == SHARED else self.value(f"operand{source} + {self._rows[rows]} * step{source}")
        )
        first, mask = self.value(f"{row} + {at} * {block.mixed or block.channel}"), self.value(f"{self._live} & {mask}")
        return self.value(f"tl.load({first} + ({self._start(block)} + {component * block.component}), {mask}, 0.0)")

    def _declare(self, view: View) -> None:
        if view not in self._sums:
            shape, lanes = self._flat, self._job.lanes
            if view.is_matrix:
                is_summed = self._is_dot(self._contraction.results[view.result].rows)
                shape = f"({lanes}, {lanes})" if is_summed else f"({self._height}, {lanes}, {lanes})"
            self._sums[view] = [self.variable(f"tl.zeros({shape}, WIDE)") for _ in range(view.block.dim)]

    def _store(self, view: View, row: str, count: str, live: str) -> None:
        block, sums, (rows, size) = view.block, self._sums.pop(view), self._contraction.results[view.result]
        copy = f"({self._job.copies[view]} + {self._tile})" if self._job.width_of(view) > 1 else self._job.copies[view]
        result, start = f"result{view.result}", self.value(f"({copy} * {count} + {row}) * {size}")
        if view.is_matrix and rows == SHARED:
            (places, mask), total = self._matrix(block), sums[0] if self._is_dot(rows) else f"tl.sum({sums[0]}, 0)"
            return self.line(f"tl.store({result} + {start} + {places}, {total}, {mask})")
        if view.is_matrix:
            places, mask = self._matrices(block, start, live)
            return self.line(f"tl.store({result} + {places}, {sums[0]}, {mask})")
        first, index = f"{result} + {start} + ({self._start(block)})", "w" if block.mixed else "u"
        if view.is_scalar and rows == SHARED:
            mask, sums = "None", [f"tl.sum({value})" for value in sums]
        elif view.is_scalar:
            mask = f"{live} & ({self._lane} == 0)"
            totals = [f"tl.sum({self._as_rows(value)}, 1, keep_dims=True)" for value in sums]
            sums = [f"tl.reshape(tl.broadcast_to({total}, {self._square}), {self._flat})" for total in totals]
        elif rows == SHARED:
            at = self.value(f"{self._indices[index].first} + tl.arange(0, {self._job.lanes})")
            first, mask = f"{first} + {at} * {block.mixed or block.channel}", f"{at} < {self._indices[index].size}"
            sums = [f"tl.sum({self._as_rows(value)}, 0)" for value in sums]
        else:
            at, mask = self._lanes(index)
            first, mask = f"{first} + {at} * {block.mixed or block.channel}", f"{live} & {mask}"
        first, mask = self.value(first), mask if mask == "None" else self.value(mask)
        if rows == SAMPLE and not view.is_scalar and block.component == 1 < block.dim:
            return self._store_joined(first, mask, sums)
        for component, value in enumerate(sums):
            self.line(f"tl.store({first} + {component * block.component}, {value}, {mask})")

    def _store_joined(self, first: str, mask: str, sums: list[str]) -> None:
        """In `mul_ir`, a channel's components are neighbours. Stored together, a warp writes whole sectors."""
        width = power_of_two(len(sums))
        parts = sums + sums[:1] * (width - len(sums))
        while parts[1:]:
            parts = [f"tl.join({a}, {b})" for a, b in zip(parts, parts[len(parts) // 2 :], strict=False)]
        joined = f"tl.reshape({parts[0]}, ({self._height} * {self._job.lanes}, {width}))"
        component = self.value(f"tl.arange(0, {width})[None, :]")
        self.line(f"tl.store({first}[:, None] + {component}, {joined}, {mask}[:, None] & ({component} < {len(sums)}))")


def _dot(a: str, b: str) -> str:
    return f"tl.dot({a}, {b}, input_precision=PRECISION, out_dtype=WIDE)"
