"""What the tensor product benchmarks share: one case for any product, graph and order of derivative."""

from functools import partial

import torch

from gapless import equivariant as eq
from gapless.kernels.memory import new_result

from . import products
from .harness import OURS, Case, Contender, Target, speedup

ORDERS = ["forward", "with backward", "with double backward"]
BARE = "bare outer product"
_COMPARED = 200  # rows of each result


def case(
    tp: eq.TensorProduct,
    order: int,
    goal: float,
    edges: torch.Tensor | None = None,
    nodes: int | None = None,
    batch: int | None = None,
    makers: dict[str, products.Maker] = products.PEERS,
) -> Case:
    batch = batch or (products.batch_for(tp) if edges is None else edges.size(1))
    inputs = products.operands(tp, batch, nodes)
    seeds = [torch.rand(len(inputs[0]), tp.irreps_out.dim)] * (order > 0) + [
        torch.rand_like(x) for x in inputs * (order > 1)
    ]

    def contender(name: str) -> Contender:
        function = (products.in_gapless if name == OURS else makers[name])(tp, edges)
        function = products.compiled(function) if name.endswith("compiled") else function
        irreps = [tp.irreps_out, tp.irreps_in1, tp.irreps_in2, None] if name == "cuEquivariance" else [None] * 4

        def moved(tensors: list, layouts: list, there: bool) -> list[torch.Tensor]:
            return [products.relayout(i, x, there) if i else x for x, i in zip(tensors, layouts, strict=False)]

        leaves = [x.detach().requires_grad_(order > 0) for x in moved(inputs, irreps[1:], True)]
        given = [x.detach().requires_grad_(order > 1 and not n) for n, x in enumerate(moved(seeds, irreps, True))]

        def run() -> list[torch.Tensor]:
            out = function(*leaves)
            grads = torch.autograd.grad(out, leaves, given[0], create_graph=order > 1) if order else ()
            return [*torch.autograd.grad(grads, [given[0], *leaves], given[1:])] if order > 1 else [out, *grads]

        return Contender(run, lambda found: moved([x[:_COMPARED] for x in found], irreps, False))

    # torch.compile has no double backward, and its backward of a gather corrupts the heap at 89 channels.
    compiles = order == 0 or (order == 1 and (edges is None or tp.irreps_in1.dim % 8 == 0))
    peers = [name for name in makers if compiles or "compiled" not in name]
    contenders = {name: partial(contender, name) for name in (*peers, OURS)}
    targets = [speedup(peers, goal, "speed over the fastest peer")]
    note = f"{batch} {'samples' if edges is None else f'edges on {nodes} nodes'}."
    if edges is not None:
        new = (nodes * tp.irreps_out.dim * 4) * (1 + (order > 1)) + order * sum(x.nbytes for x in inputs)
        held = sum(x.nbytes for x in inputs + seeds)
        figure = "memory over inputs, outputs and gradients"
        targets.append(Target(figure, lambda results: (held + results[OURS].peak_bytes) / (held + new), 1.1, True))
    return Case(note, contenders, targets, 3, 1, 1e-5, counts_memory=edges is not None, settle=True)


def bare_outer_product(tp: eq.TensorProduct, batch: int) -> Contender:
    """As large a result, in the same kind of memory, from one multiplication for each entry."""
    across = max(n for n in range(1, 513) if tp.irreps_out.dim % n == 0)
    x, y = torch.rand(batch, tp.irreps_out.dim // across, 1), torch.rand(batch, 1, across)
    return Contender(lambda: torch.mul(x, y, out=new_result((batch, x.size(1), across), x.dtype)))
