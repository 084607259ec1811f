"""Random tensor products against e3nn. Each compiles kernels of its own, and runs on several inputs.

About one seed in two hundred, such as 42 and 311, misses fp32's tolerance in a second gradient whose terms cancel.
e3nn's own fp32 result is then about as far from the fp64 one as ours is.
"""

import random

import pytest
import torch

from gapless import equivariant as eq
from gapless.kernels.contraction import cpu
from tests.differential.seeds import seeds
from tests.products import HAS_OLD_SIGNS, MODES, assert_near, derivatives, e3nn_convolution, in_mul_ir, o3, quick_e3nn

INPUTS = 6  # for each product
SAMPLES = [0, 1, 2, 3, 7, 16, 17, 47, 48, 49, 100]


def draw_paths(rng):
    """The irreps of x, y and the output, and instructions that may share entries or leave them unused."""

    def draw_mul():
        return rng.choice([1, 1, 2, 3, 4, 5, 8, 16, 17, 32, rng.randint(1, 40)])

    def draw_irrep():
        return eq.Irrep(rng.choice([0, 0, 1, 1, 1, 2, 2, 3]), rng.choice([1, -1]))

    x = [(draw_mul(), draw_irrep()) for _ in range(rng.randint(1, 3))]
    y = [(rng.choice([1, 1, draw_mul(), rng.choice(x)[0]]), draw_irrep()) for _ in range(rng.randint(1, 2))]
    out, paths = [], []
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        i, j, mode = rng.randrange(len(x)), rng.randrange(len(y)), rng.choice(MODES)
        if mode.startswith("uu") and x[i][0] != y[j][0]:
            j, y = len(y), [*y, (x[i][0], draw_irrep())]
        (u, a), (v, b), weighted = x[i], y[j], mode == "uvw" or rng.random() < 0.7
        w = {"uvu": u, "uvv": v, "uuu": u, "uvuv": u * v}.get(mode, draw_mul() if weighted else 1)
        shareable = [n for n, (mul, ir) in enumerate(out) if ir in a * b and (mul == w or ("w" in mode and weighted))]
        if not shareable or rng.random() < 0.3:
            shareable, out = [len(out)], [*out, (w, rng.choice(a * b))]
        paths.append((i, j, rng.choice(shareable), mode, weighted, rng.choice([1.0, 1.0, 1.0, 0.3, 2.0])))
    out += [(rng.choice([0, 3]), draw_irrep())] * (rng.random() < 0.2)
    return *(str(eq.Irreps(irreps)) for irreps in (x, y, out)), paths


def draw_options(rng, irreps):
    options = {
        "irrep_normalization": rng.choice(["component", "norm", "none"]),
        "path_normalization": rng.choice(["element", "path", "none"]),
        "shared_weights": rng.random() < 0.5,
        "internal_weights": False,
    }
    for name, entries in zip(("in1_var", "in2_var", "out_var"), irreps, strict=True):
        options[name] = [rng.choice([0.5, 1.0, 3.0]) for _ in eq.Irreps(entries)] if rng.random() < 0.3 else None
    return options


def draw_broadcast(rng):
    """The leading dims of x, y and the weights."""
    full = rng.choice([(rng.choice(SAMPLES),), (rng.randint(1, 3), rng.randint(0, 5))])
    x, y, weight = (rng.choice([full, full, full, full[1:], (1,), (*full[:-1], 1), ()]) for _ in range(3))
    return x, y, weight or (1,)


def draw_edges(rng):
    """The node count, senders and receivers, with loops, repeats and lone nodes."""
    nodes, count = rng.choice([1, 2, 5, 30]), rng.choice(SAMPLES)
    senders, receivers = (torch.randint(rng.randint(1, nodes), (count,)) for _ in range(2))
    edges = torch.stack([senders, receivers.sort().values if rng.random() < 0.3 else receivers], 1)
    return nodes, *edges.to(rng.choice([torch.int32, torch.int64])).unbind(1)


def draw_operand(rng, shape, dtype):
    """Contiguous, or a slice of something wider, or with gaps, or transposed."""
    wide = torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)
    part = wide[..., 1 : 1 + shape[-1]]
    return rng.choice(
        [part.clone(), part.clone(), part, wide[..., 1::2], part.movedim(-1, 0).contiguous().movedim(0, -1)]
    )


def check_input(rng, case, ours, theirs, dtype):
    leading, run_ours, run_theirs = draw_broadcast(rng), ours, theirs
    if case["convolution"]:
        nodes, senders, receivers = case["edges"] = draw_edges(rng)
        leading, run_theirs = [(nodes,), senders.shape, senders.shape], e3nn_convolution(theirs, senders, receivers)

        def run_ours(x, y, weight=None):
            return eq.Convolution(ours)(x, y, weight, senders, receivers)

    shapes = [(*leading[0], ours.irreps_in1.dim), (*leading[1], ours.irreps_in2.dim)]
    shapes += [(*(() if ours.shared_weights else leading[2]), ours.weight_numel)] * bool(ours.weight_numel)
    inputs = [draw_operand(rng, shape, dtype) for shape in shapes]
    case["inputs"] = [(tuple(x.shape), x.stride()) for x in inputs]
    found = derivatives(in_mul_ir(run_ours, ours), inputs, order=2)
    for case["result"], expected in enumerate(derivatives(run_theirs, inputs, order=2)):
        assert_near(found[case["result"]], expected)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_random_product_matches_e3nn_to_second_order(seed, monkeypatch, threads):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    arguments, dtype = draw_paths(rng), rng.choice([torch.float32, torch.float64, torch.float64])
    options, layout = draw_options(rng, arguments[:3]), rng.choice(["mul_ir", "ir_mul"])
    case = {"product": arguments, "options": options, "layout": layout, "dtype": dtype}
    case |= {"convolution": rng.random() < 0.4, "tables": rng.random() < 0.25}
    if case["tables"]:  # as for the long paths of a large product
        monkeypatch.setattr(cpu, "BUDGET", 0)
    monkeypatch.setattr(cpu, "_MOVED", 99 * (seed % 4 > 0))  # as for a graph with many edges to a node
    try:
        with quick_e3nn(dtype):
            ours, theirs = (
                eq.TensorProduct(*arguments, **options, layout=layout),
                o3.TensorProduct(*arguments, **options),
            )
        assert torch.equal(ours.output_mask, theirs.output_mask)
        ours = eq.TensorProduct.from_e3nn(theirs, layout) if HAS_OLD_SIGNS or rng.random() < 0.2 else ours
        for _ in range(INPUTS):
            case["threads"] = rng.choice([1, 1, 1, 2, 3])
            threads(case["threads"])
            check_input(rng, case, ours, theirs, dtype)
    except Exception as error:
        error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1: {case}")
        raise
