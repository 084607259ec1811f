"""Runs AMX's instructions as vector code, from their definitions in Intel's manual, on a CPU that lacks them."""

import dataclasses
import functools
import importlib

import torch
from llvmlite import ir

from gapless.jit import PAIR, Matrix, Pointer, amx, fma, target


def emulate(monkeypatch):
    """Kernels built from now on take the matrix unit's route. Returns the names of the instructions written."""
    real, issued = target.current_target(), set()

    def issue(k, name, registers, memory=None, stride=None):
        issued.add(name)
        _run(k, name, registers, memory, stride)

    monkeypatch.setattr(amx, "_issue", issue)
    monkeypatch.setattr(amx, "_is_permitted", lambda: True)
    monkeypatch.setattr(
        amx, "is_usable", functools.cache(lambda asked: asked == real and amx._works_here.__wrapped__())
    )
    monkeypatch.setattr(importlib.import_module("gapless.jit.kernel"), "_kernels", {})
    return issued


def with_amx(machine):
    return dataclasses.replace(machine, features=(*machine.features, "avx512bf16", "amx-tile", "amx-bf16"))


def _state(k, name, words):
    """The registers belong to the module, so the emulation is right on one thread only."""
    if name not in k.module.globals:
        variable = ir.GlobalVariable(k.module, ir.ArrayType(ir.IntType(32), words), name)
        variable.initializer, variable.linkage = variable.value_type(None), "internal"
        variable.type = ir.PointerType()
    return Pointer(k, k.module.globals[name], PAIR)


def _run(k, name, registers, memory, stride):
    layout = _state(k, "layout", 16)
    tiles = [Matrix(_state(k, "tiles", 8 * 256) + 256 * n, 16) for n in registers]
    # An instruction on a register that is not configured faults. Here it has no rows, and the result is wrong.
    palette = layout.view(torch.uint8)[0].to(torch.int64)
    rows = [layout.view(torch.uint8)[48 + n].to(torch.int64) * palette for n in registers]
    lanes = [layout.view(torch.uint16)[8 + n].to(torch.int64) // 4 for n in registers]
    if name in ("ldtilecfg", "tilerelease"):
        layout.store(0, memory.view(PAIR).load() if memory else k.vector(0, PAIR))
        return
    with k.loop(0, rows[0]) as i:
        row = tiles[0].at(i).data
        there = memory and (memory.view(torch.uint8) + i * stride).view(PAIR)
        if name == "tilestored64":
            there.store(0, row.load(), lanes[0])
        elif name == "tdpbf16ps":
            fits = rows[0].equals(rows[1]) & lanes[1].equals(rows[2]) & lanes[0].equals(lanes[2])
            with k.when(fits), k.loop(0, lanes[1]) as step:
                sums, left = row.view(torch.float32), k.vector(tiles[1].at(i).data[step], PAIR)
                sums.store(0, fma(left, tiles[2].at(step).data.load(), sums.load()))
        else:
            row.store(
                0, {"tilezero": lambda: k.vector(0, PAIR), "tileloadd64": lambda: there.load(0, lanes[0])}[name]()
            )
