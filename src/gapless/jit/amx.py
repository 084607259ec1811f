"""Products of bf16 pairs on Intel's matrix unit, AMX. Its eight registers each hold 16 rows of one vector."""

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from llvmlite import ir

from .builder import Builder
from .kernel import kernel
from .pointer import Matrix, Pointer
from .target import Target, current_target
from .values import PAIR, Index

SIDE = 16  # the rows of a register, and its lanes
WIDTH = 4  # registers of sums. The next holds the left operand, and the other three take turns with the right
_LEFT, _RIGHT = 4, (5, 6, 7)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers


def is_usable(target: Target) -> bool:
    """A target for another machine is taken at its word."""
    return "amx-bf16" in target.features and (target != current_target() or _works_here())


@contextmanager
def configured(k: Builder, depth: int = SIDE) -> Iterator[None]:
    """Sets up the thread's registers for steps of `depth` pairs, and frees them afterwards."""
    shapes = [(SIDE, SIDE)] * WIDTH + [(SIDE, depth)] + [(depth, SIDE)] * len(_RIGHT)
    layout = bytearray(64)  # the palette, then from byte 16 each register's bytes a row, and from 48 its rows
    layout[0], layout[16:32:2], layout[48:56] = 1, [4 * lanes for _, lanes in shapes], [rows for rows, _ in shapes]
    memory = k.scratch(torch.uint8, len(layout))
    for at, byte in enumerate(layout):
        memory[at] = byte
    _issue(k, "ldtilecfg", [], memory)
    yield
    _issue(k, "tilerelease", [])


@contextmanager
def summing(k: Builder, c: Matrix, vectors: int, add: bool) -> Iterator[Callable[[Matrix, Matrix], None]]:
    """Holds `SIDE` rows of `vectors` vectors of `c`, and gives a function that adds one step of `a @ b` to them."""

    def step(a: Matrix, b: Matrix) -> None:
        _move(k, "tileloadd64", _LEFT, a)
        for n in range(vectors):
            _move(k, "tileloadd64", _RIGHT[n % len(_RIGHT)], b.at(0, n * SIDE))
            _issue(k, "tdpbf16ps", [n, _LEFT, _RIGHT[n % len(_RIGHT)]])

    for n in range(vectors):
        _move(k, "tileloadd64", n, c.at(0, n * SIDE)) if add else _issue(k, "tilezero", [n])
    yield step
    for n in range(vectors):
        _move(k, "tilestored64", n, c.at(0, n * SIDE))


def _move(k: Builder, name: str, register: int, matrix: Matrix) -> None:
    _issue(k, name, [register], matrix.data, matrix.row * matrix.data.dtype.itemsize)


def _issue(
    k: Builder, name: str, registers: list[int], memory: Pointer | None = None, stride: Index | None = None
) -> None:
    numbers = [k.value(register, torch.uint8) for register in registers]
    rest = [x for x in (memory, None if stride is None else k.value(stride, torch.int64)) if x is not None]
    k.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *numbers, *rest)


@kernel
def _try_amx(k: Builder) -> None:
    a, b = (Matrix(k.pointer(name, torch.bfloat16).view(PAIR), row) for name, row in (("a", SIDE), ("b", WIDTH * SIDE)))
    c = Matrix(k.pointer("c", torch.float32), WIDTH * SIDE)
    with configured(k), k.tasks(), summing(k, c, WIDTH, True) as step:
        step(a, b)


def _is_permitted() -> bool:
    """Linux ends a process that uses the registers without asking first."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@functools.cache
def _works_here() -> bool:
    """One product of small integers, against torch's, before any of a user's."""
    if not _is_permitted():
        return False
    shapes = (SIDE, 2 * SIDE), (2 * SIDE, WIDTH * SIDE), (SIDE, WIDTH * SIDE)
    a, b, c = (torch.arange(m * n, device="cpu").square().view(m, n) % 13 - 6 for m, n in shapes)
    found, paired = c.float(), b.view(SIDE, 2, -1).mT.contiguous()
    _try_amx().launch(1, 0, a=a.bfloat16(), b=paired.bfloat16(), c=found)
    if not (agrees := torch.equal(found.long(), c + a @ b)):
        warnings.warn("this CPU's matrix unit gave a wrong product, so gapless uses its vectors instead.", stacklevel=2)
    return agrees
