"""Trusts a GPU kernel only once it has given the reference's answer on the device that it is to run on."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from ..jit import cache, gpu
from ..jit.kernel import source_digest
from .devices import warn_once

# Of the largest entry. The reference may itself round to the dtype, or to TF32.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_guarded: list["Guarded"] = []


class Draw:
    """Makes a sample's tensors, and leaves torch's own generator as it is."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self.device, dtype)


class Guarded:
    """A function that launches GPU kernels. Its first argument is a tensor, or a sequence that starts with one.

    `kind(*arguments)` tells all that the kernels are specialised on, and `sample(draw, *kind)` makes small arguments of
    that kind. `examples` are kinds that, between them, reach all of its code. With `work(*arguments)`, a count of
    operations, it is also timed against the reference, which may win where Triton can't use the tensor cores.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        name: str,
        reference: Callable[..., Any],
        kind: Callable[..., tuple[Hashable, ...]],
        sample: Callable[..., Sequence[Any]],
        examples: Sequence[tuple[Hashable, ...]],
        work: Callable[..., int] = lambda *arguments: 0,
    ) -> None:
        self.run, self.name, self.reference, self.sample, self.examples = run, name, reference, sample, examples
        self._kind, self._work, self._verdicts = kind, work, dict[Hashable, bool]()
        _guarded.append(self)

    def __call__(self, *arguments: Any) -> Any:
        first = _first_tensor(arguments)
        kind, device = self._kind(*arguments), first.device
        if self.is_sound(kind, device):
            routes = [functools.partial(route, *arguments) for route in (self.run, self._plain)]
            try:
                return routes[gpu.fastest(self.name, kind, self._work(*arguments), first, routes)]()
            except triton.TritonError as error:
                self._refuse(kind, device, _said(error))
        return self._plain(*arguments)

    def _plain(self, *arguments: Any) -> Any:
        with torch.autocast(_first_tensor(arguments).device.type, enabled=False):
            return self.reference(*arguments)

    def is_sound(self, kind: tuple[Hashable, ...], device: torch.device) -> bool:
        """A pass is kept in the kernel cache. A failure is not: its cause may be mended."""
        if (kind, device) not in self._verdicts:
            key = cache.key_for(self.name, repr(kind), gpu.describe(device), source_digest(Path(__file__).parent))
            if cache.read(key) is None:
                if fault := self.fault(kind, device):
                    self._refuse(kind, device, fault)
                    return False
                cache.write(key, b"")
            self._verdicts[kind, device] = True
        return self._verdicts[kind, device]

    def fault(self, kind: tuple[Hashable, ...], device: torch.device) -> str | None:
        """What goes wrong on a sample, with any of the tiles that tuning may pick."""
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                arguments = self.sample(Draw(device), *kind)
                expected = self.reference(*arguments)
                for number in range(gpu.MOST_TILES):
                    with gpu.using_tile(number):
                        if error := _excess(self.run(*arguments), expected):
                            return f"it differs from the reference by {error:.1e}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return _said(error)
        return None

    def _refuse(self, kind: tuple[Hashable, ...], device: torch.device, fault: str) -> None:
        self._verdicts[kind, device] = False
        warn_once(
            f"gapless's kernel for {self.name} fails on {gpu.describe(device)}: {fault}. A slower route gives the "
            "right answer in its place. `gapless doctor` checks all kernels."
        )


def everything() -> list[Guarded]:
    """Of all the operators."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg and importlib.util.find_spec(name := f"{__package__}.{module.name}.gpu"):
            importlib.import_module(name)
    return _guarded


def guarded(name: str, **parts: Any) -> Callable[[Callable[..., Any]], Guarded]:
    return functools.partial(Guarded, name=name, **parts)


def _first_tensor(arguments: Sequence[Any]) -> torch.Tensor:
    return arguments[0] if isinstance(arguments[0], torch.Tensor) else arguments[0][0]


def _excess(found: Any, expected: Any) -> float:
    """The first error that is past the tolerance, else 0. The reference gives None for what is the kernels' own."""
    for ours, theirs in zip(*([x] if isinstance(x, torch.Tensor) else x for x in (found, expected)), strict=True):
        if theirs is not None and (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return torch.inf
        if theirs is not None and not theirs.is_floating_point():
            if not torch.equal(ours, theirs):
                return torch.inf
        elif theirs is not None and theirs.numel():
            error = float((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max().clamp(min=1e-30))
            if not error <= _TOLERANCES[theirs.dtype]:
                return error
    return 0.0


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1].rstrip('.')}"
