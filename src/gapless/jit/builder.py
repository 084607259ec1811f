"""Writes a kernel's LLVM IR from Python that reads like its loop nest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from llvmlite import ir

from ..dtypes import compute_dtype
from .compiler import TIDY
from .pointer import Pointer
from .target import Target
from .values import Emitter, Index, Value, Variable, ir_type, minimum

P = ParamSpec("P")
_ADDRESS, _WORD = ir.PointerType(), ir.IntType(64)

# A launch shares one block of 8-byte slots among its threads: these, then the kernel's arguments.
NEXT_TASK, NEXT_THREAD, TASK_COUNT, SCRATCH, SCRATCH_BYTES = HEADER = range(5)
CACHE_LINE = 64


class Argument(NamedTuple):
    name: str
    dtype: torch.dtype
    is_pointer: bool


class Builder(Emitter):
    """One kernel under construction. Every thread of a launch runs it, and they share out `tasks()`."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        self.arguments: list[Argument] = []
        self.scratch_bytes = 0
        self.is_tidy = False  # a kernel that hoists and shares its own values sets this, to compile in half the time
        self._routines: dict[object, ir.Function] = {}
        self.ir = self._begin(name, [_ADDRESS])
        self._block = Pointer(self, self.ir.function.args[0], torch.int64)
        self._thread = self._claim(NEXT_THREAD)

    def finish(self) -> str:
        self.ir.ret_void()
        return TIDY * self.is_tidy + str(self.module)

    # Arguments and memory

    def pointer(self, name: str, dtype: torch.dtype) -> Pointer:
        """Declares a tensor argument."""
        return self._address(self._declare(Argument(name, dtype, True)), dtype)

    def integer(self, name: str) -> Value:
        """Declares an int64 argument."""
        return self._block[self._declare(Argument(name, torch.int64, False))]

    def real(self, name: str, dtype: torch.dtype) -> Value:
        """Declares a float argument, to be used with values stored as `dtype`."""
        slot = self._declare(Argument(name, torch.float64, False))
        return self._block[slot].view(torch.float64).to(compute_dtype(dtype))

    def scratch(self, dtype: torch.dtype, count: int) -> Pointer:
        """Uninitialised memory that belongs to the running thread, aligned to a cache line."""
        start = self.scratch_bytes
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        mine = self._address(SCRATCH, torch.uint8) + self._thread * self._block[SCRATCH_BYTES]
        return Pointer(self, (mine + start).ir, dtype)

    def variable(self, initial: Value | int) -> Variable:
        """A value that a loop can carry. It lives in a register where there is one."""
        first = initial if isinstance(initial, Value) else self.value(initial, torch.int64)
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ir_type(first.dtype, first.lanes))
        variable = Variable(self, slot, first.dtype, first.lanes)
        variable.set(first)
        return variable

    # Control flow

    @contextmanager
    def repeat(self, condition: Callable[[], Value], unroll: int = 1) -> Iterator[None]:
        """`while condition():`. LLVM unrolls a loop only as far as `unroll` asks."""
        head, body, end = (self.ir.append_basic_block(name) for name in ("head", "body", "end"))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        self.ir.cbranch(condition().ir, body, end)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(head).set_metadata("llvm.loop", self._unroll_hint(unroll))
        self.ir.position_at_end(end)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1, unroll: int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step):`, for a positive step."""
        counter, limit = self.variable(start), stop.get() if isinstance(stop, Variable) else stop
        with self.repeat(lambda: counter < limit, unroll):
            index = counter.get()
            yield index
            stride = self.value(step, torch.int64)
            counter.set(index.like(self.ir.add(index.ir, stride.ir, flags=["nsw"])))

    @contextmanager
    def blocks(self, start: Index, stop: Index, size: int) -> Iterator[tuple[Value, Value]]:
        """Loops over a range in blocks, giving each one's start and size. The last may be smaller."""
        with self.loop(start, stop, size) as at:
            yield at, minimum(stop - at, size)

    def pieces(self, total: Index, size: int, rest_singly: bool = False) -> Iterator[tuple[Index, int]]:
        """Covers `total` with pieces whose size is a Python int, giving each one's start and size.

        The body is emitted for the whole pieces, and again for the rest. If `total` is known only at run time, that is
        once for each size that the rest can have, or with `rest_singly` once, for pieces of 1.
        """
        whole = total - total % size
        if isinstance(whole, Value) or whole > size:
            with self.loop(0, whole, size) as at:
                yield at, size
        elif whole:
            yield 0, size
        if rest_singly and isinstance(total, Value) and size > 1:
            with self.loop(whole, total) as at:
                yield at, 1
        else:
            for rest in self.cases(total % size, range(1, size)):
                yield whole, rest

    def strips(self, size: Index, lanes: int) -> Iterator[tuple[Index, Index | None]]:
        """Covers `size` elements with vectors: `for at, count in k.strips(n, lanes): x.load(at, count)`.

        The body is emitted for whole vectors, where `count` is None, and again for the tail.
        """
        whole = size - size % lanes
        if isinstance(whole, int) and whole <= 8 * lanes:
            yield from ((at, None) for at in range(0, whole, lanes))
        else:
            with self.loop(0, whole, lanes) as at:
                yield at, None
        if isinstance(size, Value):
            with self.when(size > whole):
                yield whole, size - whole
        elif size % lanes:
            yield whole, size % lanes

    def cases(self, value: Index, options: range) -> Iterator[int]:
        """Emits the body for each option as a Python int, and runs the one that equals `value`, if any."""
        for option in options:
            if isinstance(value, Value):
                with self.when(value.equals(option)):
                    yield option
            elif value == option:
                yield option

    @contextmanager
    def tasks(self, count: Value | None = None) -> Iterator[Value]:
        """Loops over task numbers, up to `count` or the launch's. Each thread takes the next when it is free."""
        task = self.variable(self._claim(NEXT_TASK))
        with self.repeat(lambda: task < (self._block[TASK_COUNT] if count is None else count)):
            yield task.get()
            task.set(self._claim(NEXT_TASK))

    def call(self, body: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Calls `body` as a function of its own, emitted once for each set of Python-side arguments."""
        passed: list[Value | Pointer] = []

        def signature(leaf: Value | Pointer) -> object:
            passed.append(leaf)
            return type(leaf) is Pointer, leaf.dtype, getattr(leaf, "lanes", None)

        key, values = (body, _map_leaves(signature, arguments)), [leaf.ir for leaf in passed]
        if key not in self._routines:
            caller = self.ir
            self.ir = self._begin(f"{body.__name__}.{len(self._routines)}", [v.type for v in values])
            function = self._routines[key] = self.ir.function
            function.linkage = "internal"
            function.attributes.add("noinline")
            received = iter(function.args)

            def parameter(leaf: Value | Pointer) -> Value | Pointer:
                argument = next(received)
                return leaf.like(argument) if isinstance(leaf, Value) else Pointer(self, argument, leaf.dtype)

            body(self, *_map_leaves(parameter, arguments))
            self.ir.ret_void()
            self.ir = caller
        self.ir.call(self._routines[key], values)

    def call_code(self, code: Pointer, *arguments: Pointer) -> None:
        """Calls the function at an address."""
        signature = ir.FunctionType(ir.VoidType(), [_ADDRESS] * len(arguments))
        # llvmlite takes a callee's signature from its type, which an opaque pointer lacks.
        callee = SimpleNamespace(function_type=signature, type=_ADDRESS, get_reference=code.ir.get_reference)
        self.ir.call(callee, [argument.ir for argument in arguments])

    def _begin(self, name: str, parameters: list[ir.Type]) -> ir.IRBuilder:
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), parameters), name)
        function.attributes.add("nounwind")
        # llvmlite accepts only the attributes that it lists, and it lists no string attribute.
        set.add(function.attributes, f'"tune-cpu"="{self.target.tuned_for}"')
        set.add(function.attributes, '"no-builtins"')  # a short copy loop beats a call of memcpy
        builder = ir.IRBuilder(function.append_basic_block("variables"))
        start = function.append_basic_block("start")
        builder.branch(start)
        builder.position_at_end(start)
        return builder

    def _unroll_hint(self, times: int) -> ir.MDValue:
        hint = ["llvm.loop.unroll.count", ir.IntType(32)(times)] if times > 1 else ["llvm.loop.unroll.disable"]
        loop = self.module.add_metadata([f"loop {len(self.module.metadata)}"])
        loop.operands = (loop, self.module.add_metadata(hint))  # a loop's node starts with itself
        return loop

    def _declare(self, argument: Argument) -> int:
        self.arguments.append(argument)
        return len(HEADER) + len(self.arguments) - 1

    def _address(self, slot: int, dtype: torch.dtype) -> Pointer:
        return Pointer(self, self.ir.load((self._block + slot).ir, typ=_ADDRESS), dtype)

    def _claim(self, slot: int) -> Value:
        return Value(self, self.ir.atomic_rmw("add", (self._block + slot).ir, _WORD(1), "monotonic"), torch.int64)


def routine(body: Callable[Concatenate[Builder, P], None]) -> Callable[Concatenate[Builder, P], None]:
    """Makes a piece of a kernel a function of its own, with shared code and all the registers to itself.

    Arguments are positional. Values and pointers, also inside tuples, are passed at run time.
    Anything else must be hashable, and specialises the code.
    """

    @functools.wraps(body)
    def call(k: Builder, /, *arguments: P.args, **_: P.kwargs) -> None:
        if _:
            raise TypeError(f"{body.__name__} is a routine, and takes positional arguments only.")
        k.call(body, arguments)

    return call


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _map_leaves(change: Callable[[Value | Pointer], object], tree: Any) -> Any:
    if isinstance(tree, Value | Pointer):
        return change(tree)
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)([_map_leaves(change, branch) for branch in tree])
    return tree
