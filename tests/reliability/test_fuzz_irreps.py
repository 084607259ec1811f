"""Any irreps give an answer or a clear error, in bounded time and memory."""

import pytest

from gapless import equivariant
from gapless.equivariant import Irreps
from tests.differential.seeds import seeds
from tests.reliability.isolation import assert_survives
from tests.reliability.mutations import damaged_bytes, damaged_text, damaged_tree

MULTIPLICITIES = [0, 1, 1, 1, 2, 3, 17, 17, 2**26, 2**31, 2**63, 10**30]
DEGREES = [0, 0, 0, 1, 1, 1, 2, 3, 6, 1000, 2**31, 10**30]


def text_case(rng, folder):
    text, pairs = "16x0e + 8x1o+2y", [(16, (0, 1)), (8, "1o"), "2e"]
    given = rng.choice(
        [
            damaged_text(rng, text, "xeoy+"),
            damaged_bytes(rng, text.encode()).decode("latin-1"),
            damaged_tree(rng, pairs),
        ]
    )
    try:
        irreps = Irreps(given)
    except (ValueError, TypeError) as error:
        assert "16x0e + 8x1o" in str(error) and len(str(error)) < 500, error
    else:
        assert Irreps(str(irreps)) == irreps and irreps.regroup().dim == irreps.dim >= 0


def product_case(rng, folder):
    x, y, out = (
        "+".join(f"{rng.choice(MULTIPLICITIES)}x{rng.choice(DEGREES)}{rng.choice('eo')}" for _ in range(count))
        for count in rng.choices([0, 1, 1, 1, 2], k=3)
    )
    name, arguments = rng.choice(
        [
            ("TensorProduct", (x, y, out, [(0, 0, 0, rng.choice(["uvw", "uvu", "uuu", "uvuv"]), True)])),
            ("FullyConnectedTensorProduct", (x, y, rng.choice([x, out]))),
            ("FullTensorProduct", (x, y)),
            ("ElementwiseTensorProduct", (x, rng.choice([x, y]))),
            ("ChannelwiseTensorProduct", (x, y)),
            ("Linear", (x, rng.choice([x, out]))),
        ]
    )
    try:
        made = getattr(equivariant, name)(*arguments)
    except ValueError as error:
        assert str(error).startswith(("irreps_", "instruction")) and len(str(error)) < 500, error
    else:
        assert len(made.output_mask) == made.irreps_out.dim and made.weight.numel() == made.weight_numel


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", [text_case, product_case])
def test_odd_irreps(case, count):
    assert_survives(case, seeds(count))
