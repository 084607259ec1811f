"""Triton's interpreter, made quicker, right in bf16, and strict about what would crash or race on a GPU."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from gapless.jit.gpu import GpuKernel

# The interpreter's time goes by programs, not by their size. These kernels have thousands, so large cases get fewer.
_LARGE_TILES = {
    **{f"attention_{name}": {"rows": 128, "columns": 128} for name in ("forward", "backward_queries", "backward_keys")},
    "window_convolve": {"rows": 256, "columns": 256, "depth": 128},
    "window_gather": {"rows": 512},
    "sparse_panel": {"rows": 256, "columns": 128},
    "sparse_few": {"rows": 256},
    "sampled_panels": {"rows": 4096, "columns": 128},
    **{name: {"rows": 1024, "columns": 128} for name in ("rows_to_panel", "windows_to_panel", "from_panel")},
}
_patched = set()


def install(monkeypatch):
    builder, memory = interpreter.interpreter_builder, Memory()
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(InterpretedFunction, "__call__", _call)
    for owner, name, ours in [
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "create_masked_load", memory.load),
        (InterpreterBuilder, "create_masked_store", memory.store),
        (GpuKernel, "start", memory.start),
    ]:
        wrap(monkeypatch, owner, name, ours)


def enlarge_tiles(monkeypatch):
    def launch(stock, kernel, tiles, *args, **kwargs):
        least = {"segment": 128, "contraction": 8}.get(kernel.name.partition("_")[0], 1)
        tiles = [tile._replace(rows=max(tile.rows, least)) for tile in tiles]
        stock(kernel, [tile._replace(**_LARGE_TILES.get(kernel.name, {})) for tile in tiles], *args, **kwargs)

    wrap(monkeypatch, GpuKernel, "launch", launch)


def wrap(monkeypatch, owner, name, ours):
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: ours(stock, *args, **kwargs))


class Memory:
    """A launch may touch only its tensors, write an address only once, and read none that it writes."""

    def start(self, stock, kernel, programs, tile, arguments):
        tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.numel()]
        spans = [sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1 for x in tensors]
        bounds = sorted((x.data_ptr(), x.data_ptr() + n * x.itemsize) for x, n in zip(tensors, spans, strict=True))
        self._starts, stops = np.array([(0, 0), *bounds], dtype=np.uint64).T
        self._stops, self._read, self._written = np.maximum.accumulate(stops), set(), []
        with np.errstate(all="ignore"):
            stock(kernel, programs, tile, arguments)
        written = np.sort(np.concatenate([np.zeros(0, np.uint64), *self._written]))
        assert (written[1:] != written[:-1]).all(), f"{kernel.name} writes an address twice"
        assert self._read.isdisjoint(self._owners(written).tolist()), f"{kernel.name} reads what it writes"

    def load(self, stock, builder, pointers, mask, other, *rest):
        """What a masked load leaves undefined is NaN."""
        owners = self._owners(pointers.data[np.asarray(mask.data, dtype=bool)])
        self._read.update(owners[:1].tolist())
        if other is None and (dtype := pointers.get_element_ty()).is_floating():
            other = builder.cast_impl(TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), dtype)
        return stock(builder, pointers, mask, other, *rest)

    def store(self, stock, builder, pointers, value, mask, *rest):
        self._written.append(pointers.data[np.asarray(mask.data, dtype=bool)])
        self._owners(self._written[-1])
        return stock(builder, pointers, value, mask, *rest)

    def _owners(self, addresses):
        owners = np.searchsorted(self._starts, addresses, side="right") - 1
        assert (addresses < self._stops[owners]).all(), "a kernel reaches outside its tensors"
        return owners


def _call(function, *args, **kwargs):
    """The stock one patches all of `triton.language` again at each call of a helper."""
    if function not in _patched:
        interpreter._patch_lang(function.fn)
        _patched.add(function)
    return function.rewrite()(*args, **kwargs)


def _cast(stock, builder, source, to):
    """NumPy has no bf16, so the interpreter holds its bits, and truncates where a GPU rounds."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if to.scalar != tl.bfloat16:
        return stock(builder, source, to)
    rounded = torch.tensor(source.data.astype(np.float32), device="cpu").bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(stock, builder, a, b, *rest):
    a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
    return stock(builder, a, b, *rest)
