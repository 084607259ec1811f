"""The common tensor products, which work out their own instructions. Other options go to `TensorProduct`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from .irreps import Irrep, Irreps, MulIrrep, named
from .product import TensorProduct


class FullyConnectedTensorProduct(TensorProduct):
    """A weighted `uvw` path wherever the selection rules allow one."""

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        **options: Any,
    ) -> None:
        x, y, out = named(irreps_in1=irreps_in1, irreps_in2=irreps_in2, irreps_out=irreps_out)
        paths = [
            (i, j, n, "uvw", True)
            for (i, a), (j, b), (n, c) in itertools.product(*map(enumerate, (x, y, out)))
            if c.ir in a.ir * b.ir
        ]
        options |= {"irrep_normalization": irrep_normalization, "path_normalization": path_normalization}
        super().__init__(x, y, out, paths, **options)


class FullTensorProduct(TensorProduct):
    """Every channel with every other, unweighted. The outputs are sorted by irrep."""

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        filter_ir_out: Any = None,
        irrep_normalization: str | None = None,
        **options: Any,
    ) -> None:
        x, y = (irreps.simplify() for irreps in named(irreps_in1=irreps_in1, irreps_in2=irreps_in2))
        found = list(_couplings(x, y, itertools.product(range(len(x)), range(len(y))), filter_ir_out))
        out, places, _ = Irreps((x[i].mul * y[j].mul, ir) for i, j, ir in found).sort()
        paths = [(i, j, place, "uvuv", False) for (i, j, _), place in zip(found, places, strict=True)]
        super().__init__(x, y, out, paths, irrep_normalization=irrep_normalization, **options)


class ElementwiseTensorProduct(TensorProduct):
    """The first channel of x with the first of y, and so on, unweighted."""

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        filter_ir_out: Any = None,
        irrep_normalization: str | None = None,
        **options: Any,
    ) -> None:
        x, y = named(irreps_in1=irreps_in1, irreps_in2=irreps_in2)
        if x.num_irreps != y.num_irreps:
            raise ValueError(f"irreps_in1 ({x}) has {x.num_irreps} channels, so irreps_in2 ({y}) needs as many.")
        channels = ([ir for mul, ir in irreps for _ in range(mul)] for irreps in (x, y))
        runs = [(len(list(run)), pair) for pair, run in itertools.groupby(zip(*channels, strict=True))]
        x, y = (Irreps(MulIrrep(mul, pair[side]) for mul, pair in runs) for side in (0, 1))
        found = list(_couplings(x, y, ((n, n) for n in range(len(x))), filter_ir_out))
        paths = [(i, j, n, "uuu", False) for n, (i, j, _) in enumerate(found)]
        out = Irreps((x[i].mul, ir) for i, _, ir in found)
        super().__init__(x, y, out, paths, irrep_normalization=irrep_normalization, **options)


class ChannelwiseTensorProduct(TensorProduct):
    """The product in a potential's convolution: a weighted `uvu` path, with an output of its own, for each coupling.

    Outputs are sorted by irrep, and the weights follow their order, as in MACE and SevenNet.
    """

    def __init__(self, irreps_in1: Any, irreps_in2: Any, filter_ir_out: Any = None, **options: Any) -> None:
        x, y = named(irreps_in1=irreps_in1, irreps_in2=irreps_in2)
        found = _couplings(x, y, itertools.product(range(len(x)), range(len(y))), filter_ir_out)
        ordered = sorted(found, key=lambda coupling: coupling[2])
        paths = [(i, j, n, "uvu", True) for n, (i, j, _) in enumerate(ordered)]
        super().__init__(x, y, [(x[i].mul, ir) for i, _, ir in ordered], paths, **options)


def _couplings(x: Irreps, y: Irreps, pairs: Iterable[tuple[int, int]], keep: Any) -> Iterator[tuple[int, int, Irrep]]:
    """`keep` is None for all, irreps in any form, or a list of `(l, p)`."""
    if keep is not None and not isinstance(keep, str | Irrep):
        keep = [Irrep(entry) if type(entry) is tuple and type(entry[-1]) is int else entry for entry in keep]
    kept = None if keep is None else next(named(filter_ir_out=keep))
    return ((i, j, ir) for i, j in pairs for ir in x[i].ir * y[j].ir if kept is None or ir in kept)
