import copy

import pytest
import torch

from gapless.equivariant import Linear
from tests.products import assert_near, assert_same_function, o3, quick_e3nn, to_ir_mul

IRREPS = "4x0e+3x1o+2x0e+0x1e+5x1o", "2x1o+3x0e+2e+4x1o+2x0e"


@pytest.mark.parametrize(
    "options",
    [{}, {"biases": True}, {"path_normalization": "path"}, {"instructions": [(4, 0), (1, 3), (0, 1), (4, 0)]}],
    ids=str,
)
def test_matches_e3nn(options):
    with quick_e3nn():
        theirs, ours, other = (
            o3.Linear(*IRREPS, **options),
            Linear(*IRREPS, **options),
            Linear(*IRREPS, layout="ir_mul", **options),
        )
    torch.nn.init.normal_(theirs.bias)
    torch.testing.assert_close(ours.output_mask, theirs.output_mask)
    ours.load_state_dict(theirs.state_dict())
    other.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, ours.irreps_in.dim, dtype=torch.float64)
    assert_same_function(copy.deepcopy(ours), theirs, [x, theirs.weight], order=2)
    assert_near(other(to_ir_mul(ours.irreps_in, x)), to_ir_mul(ours.irreps_out, theirs(x)))


def test_weights_for_each_sample():
    with quick_e3nn():
        theirs, ours = (make(*IRREPS, shared_weights=False) for make in (o3.Linear, Linear))
    inputs = [torch.randn(5, size, dtype=torch.float64) for size in (ours.irreps_in.dim, ours.weight_numel)]
    assert_same_function(ours, theirs, inputs)


def test_one_gemm_for_each_irrep():
    layer = Linear(*IRREPS)
    with torch.profiler.profile(acc_events=True) as profile:
        layer(torch.randn(7, layer.irreps_in.dim))
    assert [event.name for event in profile.events() if event.name.endswith("mm")] == ["aten::mm"] * 2


@pytest.mark.slow
def test_compiles():
    layer = Linear(*IRREPS, biases=True)
    x = torch.randn(7, layer.irreps_in.dim)
    assert_near(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_bad_input():
    layer = Linear("2x1o", "1o")
    for call, message in [
        (lambda: layer(torch.zeros(5)), r"features must have shape \(..., 6\)"),
        (lambda: layer(torch.zeros(6), torch.zeros(3)), r"weight must have shape \(2,\)"),
        (lambda: Linear("1o", "1e", instructions=[(0, 0)]), "same irrep"),
        (lambda: Linear("1o", "1o", biases=[True]), "0e"),
        (lambda: Linear("1o", "1o", internal_weights=False)(torch.zeros(3)), "Pass a weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"features is torch\.float64"):
        layer(torch.zeros(6).double())
