"""The paths of a tensor product: e3nn's instructions, checked and normalised."""

import math
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .irreps import Irreps

# The multiplicity indices of x, y, the output and the weights in each connection mode.
MODES = {
    "uvw": ("u", "v", "w", "uvw"),
    "uvu": ("u", "v", "u", "uv"),
    "uvv": ("u", "v", "v", "uv"),
    "uuw": ("u", "u", "w", "uw"),
    "uuu": ("u", "u", "u", "u"),
    "uvuv": ("u", "v", "uv", "uv"),
}
LAYOUTS = ("mul_ir", "ir_mul")
OPERANDS = ("irreps_in1", "irreps_in2", "irreps_out")


class Instruction(NamedTuple):
    """One path. `path_weight` includes the normalisation, and `path_shape` is that of its weights."""

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float
    path_shape: tuple[int, ...]

    @property
    def weight_count(self) -> int:
        return math.prod(self.path_shape) * self.has_weight

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(MODES[self.connection_mode][3], self.path_shape, strict=True))


def checked(irreps: Sequence[Irreps], given: Iterable[Any]) -> list[Instruction]:
    found = []
    for number, entry in enumerate(given):
        try:
            found.append(_instruction(irreps, entry))
        except ValueError as error:
            raise ValueError(f"instruction {number}, {entry!r}: {error}") from None
    return found


def _instruction(irreps: Sequence[Irreps], entry: Any) -> Instruction:
    try:
        fields: Any = (*entry, 1.0) if len(entry) == 5 else entry
        i1, i2, i3, mode, has_weight, scale = fields
        numbers, scale = [operator.index(n) for n in (i1, i2, i3)], float(scale)
    except (TypeError, ValueError):
        raise ValueError("expected (i_in1, i_in2, i_out, mode, has_weight), and perhaps a path weight.") from None
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"the mode must be one of {', '.join(MODES)}.")
    for name, n, among in zip(OPERANDS, numbers, irreps, strict=True):
        if not 0 <= n < len(among):
            raise ValueError(f"{name} has {len(among)} entries ({among}), so there is no entry {n}.")
    x, y, out = (among[n] for n, among in zip(numbers, irreps, strict=True))
    if out.ir not in x.ir * y.ir:
        raise ValueError(f"the selection rules let {x.ir} x {y.ir} give {x.ir * y.ir}, but irreps_out has {out.ir}.")
    sizes = {"u": x.mul, "v": y.mul, "w": out.mul}
    for name, letters, (mul, _) in zip(OPERANDS, MODES[mode], (x, y, out), strict=False):
        if mul != (needed := math.prod(sizes[letter] for letter in letters)):
            raise ValueError(f"mode {mode} needs a multiplicity of {needed} in {name}, not {mul}.")
    shape = tuple(sizes[letter] for letter in MODES[mode][3])
    if not has_weight and all(shape) and (mode == "uvw" or (mode == "uuw" and out.mul != 1)):
        raise ValueError(f"mode {mode} needs weights to make {out}.")
    if not 0 <= scale < math.inf:
        raise ValueError("a path weight scales a variance, so it must be finite and not negative.")
    return Instruction(*numbers, mode, bool(has_weight), scale, shape)  # type: ignore[arg-type, call-arg]


def normalised(
    irreps: Sequence[Irreps],
    paths: list[Instruction],
    variances: Sequence[Iterable[float] | None],
    irrep_normalization: str,
    path_normalization: str,
) -> list[Instruction]:
    """Scales the paths so that each output has the wanted variance when the weights have variance 1."""
    require_choice("irrep_normalization", irrep_normalization, ("component", "norm", "none"))
    require_choice("path_normalization", path_normalization, ("element", "path", "none"))
    var1, var2, var_out = map(_variances, ("in1_var", "in2_var", "out_var"), variances, irreps)

    def variance(path: Instruction) -> float:
        """Of the sum over the multiplicity indices that the output lacks."""
        summed = (size for letter, size in path.sizes.items() if letter not in MODES[path.connection_mode][2])
        return var1[path.i_in1] * var2[path.i_in2] * math.prod(summed)

    found = []
    for path in paths:
        d1, d2, d3 = (among[n].ir.dim for among, n in zip(irreps, path[:3], strict=True))
        peers = [variance(other) for other in paths if other.i_out == path.i_out]
        gain = {"component": d3, "norm": d1 * d2, "none": 1}[irrep_normalization]
        spread = {"element": sum(peers), "path": variance(path) * len(peers), "none": 1}[path_normalization]
        found.append(
            path._replace(path_weight=math.sqrt(gain / (spread or 1) * var_out[path.i_out] * path.path_weight))
        )
    return found


def _variances(name: str, given: Iterable[float] | None, irreps: Irreps) -> list[float]:
    found = [1.0] * len(irreps) if given is None else list(map(float, given))
    if len(found) != len(irreps) or not all(0 <= value < math.inf for value in found):
        raise ValueError(f"{name} needs a variance for each of the {len(irreps)} entries of {irreps}, not {found}.")
    return found


def output_mask(irreps: Irreps, written: Container[int]) -> torch.Tensor:
    """e3nn's buffer: 1 for each component of the entries that are written, and 0 for those that are always zero."""
    return torch.tensor([float(n in written) for n, entry in enumerate(irreps) for _ in range(entry.dim)])


def are_shared(shared_weights: bool | None, internal_weights: bool | None) -> bool:
    """Whether all samples have the same weights, as they do by default."""
    shared = shared_weights is None or bool(shared_weights)
    if internal_weights and not shared:
        raise ValueError("internal weights are shared by all samples. Pass internal_weights=False.")
    return shared


def require_choice(name: str, given: object, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r}.")
