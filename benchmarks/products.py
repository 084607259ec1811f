"""Tensor products of published models, and the same products in e3nn and cuEquivariance."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gapless import equivariant as eq
from gapless.equivariant.instructions import MODES

CHANNELWISE = [
    "mace-large", "mace-medium", "nequip-water", "nequip-lips", "nequip-aspirin", "nequip-toluene", "nequip-benzene",
    "nequix-first", "sevennet-l3i5-middle",
]  # fmt: skip
CONNECTED = ["diffdock-l1", "diffdock-l2", "tetris-poly-1", "tetris-poly-2"]
DEGREES = [f"L={degree}" for degree in range(1, 5)]
Function = Callable[..., torch.Tensor]
Edges = torch.Tensor | None  # `(2, edges)`: senders and receivers, for a convolution
Maker = Callable[[eq.TensorProduct, Edges], Function]


def problem(data: Path, kind: str, name: str) -> eq.TensorProduct:
    """A published product, or "L=2": `16x0e + 16x1o + 16x2e` with itself or, channel-wise, with the harmonics."""
    if name in DEGREES:
        harmonics = eq.Irreps.spherical_harmonics(int(name[2:]))
        wide = eq.Irreps((16, ir) for _, ir in harmonics)
        found = {"in1": wide, "in2": harmonics if kind == "channelwise" else wide, "out": wide, "keep": None}
        found["shared_weights"] = kind != "channelwise"
    else:
        found = next(p for p in json.loads((data / "equivariant" / "problems.json").read_text()) if p["name"] == name)
    options = {"shared_weights": found["shared_weights"], "internal_weights": False}
    if kind == "channelwise":
        return eq.ChannelwiseTensorProduct(found["in1"], found["in2"], found["keep"], **options)
    if kind == "full":
        return eq.FullTensorProduct(found["in1"], found["in2"])
    return eq.FullyConnectedTensorProduct(found["in1"], found["in2"], found["out"], **options)


def sizes(tp: eq.TensorProduct) -> list[int]:
    """Of one sample's operands and result."""
    return [tp.irreps_in1.dim, tp.irreps_in2.dim, tp.weight_numel * (not tp.shared_weights), tp.irreps_out.dim]


def batch_for(tp: eq.TensorProduct) -> int:
    batch = 10_000
    while batch * max(sizes(tp)) * 4 >= 1e9:
        batch //= 2
    return batch


def operands(tp: eq.TensorProduct, batch: int, nodes: int | None = None) -> list[torch.Tensor]:
    weight = (tp.weight_numel,) if tp.shared_weights else (batch, tp.weight_numel)
    shapes = [(nodes or batch, tp.irreps_in1.dim), (batch, tp.irreps_in2.dim), *[weight] * bool(tp.weight_numel)]
    return [torch.rand(shape).sub_(0.5) for shape in shapes]


def useful_flops(tp: eq.TensorProduct) -> int:
    """Of one sample: the FMAs that are left when the coefficients have met y, and those of the weights."""
    total = 0
    for path in tp.instructions:
        x, y, out = (irreps[n] for irreps, n in zip((tp.irreps_in1, tp.irreps_in2, tp.irreps_out), path, strict=False))
        nonzero = eq.clebsch_gordan(x.ir.l, y.ir.l, out.ir.l) != 0
        pairs = x.mul * y.mul
        total += y.mul * int(nonzero.sum()) + pairs * int(nonzero.any(1).sum()) + path.weight_count * out.ir.dim
    return 2 * total


@contextmanager
def _e3nn_mode(mode: str) -> Iterator[Any]:
    import e3nn.o3

    before = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode=mode)
    try:
        yield e3nn.o3
    finally:
        e3nn.set_optimization_defaults(**before)


def in_gapless(tp: eq.TensorProduct, edges: Edges) -> Function:
    return tp if edges is None else functools.partial(eq.Convolution(tp), senders=edges[0], receivers=edges[1])


def _arguments(tp: eq.TensorProduct, irreps: Any) -> tuple[Any, ...]:
    sides = (irreps(str(side)) for side in (tp.irreps_in1, tp.irreps_in2, tp.irreps_out))
    return *sides, [path[:5] for path in tp.instructions]


def in_e3nn(tp: eq.TensorProduct, edges: Edges, mode: str = "script") -> Function:
    with _e3nn_mode(mode) as o3:
        product = o3.TensorProduct(*_arguments(tp, o3.Irreps), shared_weights=tp.shared_weights, internal_weights=False)
    return _unfused(product.to(tp.output_mask.device), edges)


def in_openequivariance(tp: eq.TensorProduct, edges: Edges) -> Function:
    """With atomics, since its deterministic convolution needs sorted edges."""
    import openequivariance as oeq

    problem = oeq.TPProblem(*_arguments(tp, oeq.Irreps), shared_weights=tp.shared_weights, internal_weights=False)
    if edges is None:
        return oeq.TensorProduct(problem)
    convolution = oeq.TensorProductConv(problem, deterministic=False)
    return lambda x, y, weight: convolution(x, y, weight, edges[1], edges[0])


def in_cuequivariance(tp: eq.TensorProduct, edges: Edges, method: str = "naive") -> Function:
    """ "naive" is its only CPU method. It works in `ir_mul`, and is not charged for the change: see `relayout`."""
    import cuequivariance as cue
    import cuequivariance_torch as cuet

    *letters, of_weights = MODES[tp.instructions[0].connection_mode]
    weighted, sides = bool(tp.weight_numel), (tp.irreps_in1, tp.irreps_in2, tp.irreps_out)
    names = [of_weights] * weighted + [component + own for component, own in zip("ijk", letters, strict=True)]
    described = cue.SegmentedTensorProduct.from_subscripts(",".join(names) + "+ijk")
    for side, (irreps, own) in enumerate(zip(sides, letters, strict=True)):
        shapes = {path[side]: [path.sizes[letter] for letter in own] for path in tp.instructions}
        for n, (mul, ir) in enumerate(irreps):
            described.add_segment(side + weighted, (ir.dim, *shapes.get(n, [mul])))
    for path in tp.instructions:
        coefficients = eq.clebsch_gordan(
            *(irreps[n].ir.l for irreps, n in zip(sides, path, strict=False)), torch.float64
        )
        described.add_path(*[None] * weighted, *path[:3], c=coefficients.numpy() * path.path_weight)
    described = described if method == "naive" else described.flatten_coefficient_modes().squeeze_modes()
    module = cuet.SegmentedPolynomial(cue.SegmentedPolynomial.eval_last_operand(described), method=method)
    if edges is None or method == "naive":
        return _unfused(lambda x, y, *weight: module([*map(torch.atleast_2d, weight), x, y])[0], edges)
    return lambda x, y, weight: module([weight, x, y], {1: edges[0]}, {0: x}, {0: edges[1]})[0]


def relayout(irreps: eq.Irreps, x: torch.Tensor, to_ir_mul: bool) -> torch.Tensor:
    parts = zip(irreps, x.split([entry.dim for entry in irreps], 1), strict=True)
    return torch.cat([p.unflatten(1, (mul, -1) if to_ir_mul else (-1, mul)).mT.flatten(1) for (mul, _), p in parts], 1)


def _unfused(product: Function, edges: Edges) -> Function:
    if edges is None:
        return product
    senders, receivers = edges

    def convolve(x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        messages = product(x.index_select(0, senders), y, weight)
        return messages.new_zeros(len(x), messages.size(1)).index_add_(0, receivers, messages)

    return convolve


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


PEERS: dict[str, Maker] = {
    "e3nn": in_e3nn,
    "e3nn, compiled": functools.partial(in_e3nn, mode="eager"),
    "cuEquivariance": in_cuequivariance,
}
GPU_PEERS: dict[str, Maker] = {
    "e3nn, compiled": PEERS["e3nn, compiled"],
    "OpenEquivariance": in_openequivariance,
    "cuEquivariance": functools.partial(in_cuequivariance, method="uniform_1d"),
}
