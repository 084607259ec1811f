"""`gapless demo --part`: a few seconds of each part beside plain PyTorch, with nothing to download."""

import copy
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from .. import autobatch, equivariant, sparse
from ..measure import interleave
from ..ragged import pack

_TOLERANCE = 1e-4


class Race(NamedTuple):
    what: str
    plain: Callable[[], torch.Tensor]
    ours: Callable[[], torch.Tensor]


def _lengths(count: int) -> list[int]:
    rng = random.Random(0)
    return [1 + int(rng.lognormvariate(2.8, 0.65)) for _ in range(count)]  # like those of sentences


def _ragged() -> Race:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval()
    items = [torch.randn(length, 256) for length in _lengths(64)]
    real = pack(items).mask()
    return Race(
        f"a Transformer layer at {real.float().mean():.0%} occupancy",
        lambda: layer(nn.utils.rnn.pad_sequence(items, True), src_key_padding_mask=~real)[real],
        lambda: layer(pack(items)).values(),
    )


def _autobatch() -> Race:
    cell, rng = nn.GRUCell(512, 512), random.Random(0)

    def grow(leaves: int) -> Any:
        left = rng.randint(1, max(leaves - 1, 1))
        return torch.randn(512) if leaves == 1 else (grow(left), grow(leaves - left))

    def encode(tree: Any) -> torch.Tensor:
        return tree if isinstance(tree, torch.Tensor) else cell(encode(tree[0]), encode(tree[1]))

    trees = [grow(length) for length in _lengths(32)]
    return Race(
        "a recursive network, written for one tree",
        lambda: torch.stack([encode(tree) for tree in trees]),
        lambda: torch.stack(autobatch.map(encode, trees)),
    )


def _sparse() -> Race:
    dense, x = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)), torch.randn(384, 768)
    pruned = sparse.prune(copy.deepcopy(dense), 0.9)
    dense.load_state_dict(pruned.state_dict())
    return Race("a feed-forward block, 90% sparse", lambda: dense(x), lambda: pruned(x))


def _equivariant() -> Race:
    tp = equivariant.ChannelwiseTensorProduct("32x0e+32x1o+32x2e", "0e+1o+2e", "0e+1o+2e", shared_weights=False)
    x, y, weight = torch.randn(100, 288), torch.randn(4000, 9), torch.randn(4000, tp.weight_numel)
    (senders, receivers), convolution = torch.randint(100, (2, 4000)), equivariant.Convolution(tp)
    of_x, of_y = tp.irreps_in1.slices(), tp.irreps_in2.slices()

    def with_dense_coefficients() -> torch.Tensor:
        sent, messages = x[senders], {}
        for _, path, weights in tp.weight_views(weight, yield_instruction=True):
            degrees = (
                irreps[n].ir.l for irreps, n in zip((tp.irreps_in1, tp.irreps_in2, tp.irreps_out), path, strict=False)
            )
            mixed = torch.einsum(
                "ej,ijk->eik", y[:, of_y[path.i_in2]], equivariant.clebsch_gordan(*degrees) * path.path_weight
            )
            messages[path.i_out] = (sent[:, of_x[path.i_in1]].unflatten(1, (32, -1)) @ mixed * weights).flatten(1)
        return x.new_zeros(100, tp.irreps_out.dim).index_add_(
            0, receivers, torch.cat([messages[n] for n in sorted(messages)], 1)
        )

    return Race(
        "an equivariant convolution on 4,000 edges",
        with_dense_coefficients,
        lambda: convolution(x, y, weight, senders, receivers),
    )


PARTS = {"ragged": _ragged, "autobatch": _autobatch, "sparse": _sparse, "equivariant": _equivariant}


@torch.no_grad()
def tour(console: Console, part: str) -> int:
    table = Table("part", "case", "PyTorch", "gapless", "speed", "error", box=None, pad_edge=False)
    torch.manual_seed(0)
    for name in PARTS if part == "all" else [part]:
        with console.status(f"{name}: compiling and timing"):
            race = PARTS[name]()
            expected = race.plain()
            error = float((race.ours() - expected).norm() / expected.norm())
            plain, ours = map(statistics.median, interleave({"plain": race.plain, "ours": race.ours}, 3, 0.5).values())
        if not error < _TOLERANCE:
            raise ValueError(
                f"the {name} part is off by {error:.1e}. Please report this with the output of `gapless doctor`."
            )
        table.add_row(
            name, race.what, f"{plain * 1e3:.1f} ms", f"{ours * 1e3:.1f} ms", f"{plain / ours:.1f}x", f"{error:.0e}"
        )
    console.print(table)
    return 0
