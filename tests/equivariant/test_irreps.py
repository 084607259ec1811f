import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gapless.equivariant import FullTensorProduct, FullyConnectedTensorProduct, Irrep, Irreps, clebsch_gordan
from tests.products import HAS_OLD_SIGNS, o3


@given(st.lists(st.tuples(st.sampled_from(["", "0x", "1x", " 12x"]), st.integers(0, 3), st.sampled_from("eoy"))))
def test_irreps_agree_with_e3nn(entries):
    text = " +".join(f"{mul}{degree}{parity}" for mul, degree, parity in entries)
    ours, theirs = Irreps(text), o3.Irreps(text)
    assert ours == theirs == Irreps(theirs) == o3.Irreps(ours) and str(ours) == str(theirs)
    assert (ours.dim, ours.num_irreps, ours.ls, ours.slices()) == (
        theirs.dim,
        theirs.num_irreps,
        theirs.ls,
        theirs.slices(),
    )
    assert (ours.simplify(), ours.sort(), ours[1:], 2 * ours) == (
        theirs.simplify(),
        theirs.sort(),
        theirs[1:],
        2 * theirs,
    )
    assert (ours.count("1o"), "1o" in ours, ours + "2e") == (theirs.count("1o"), "1o" in theirs, theirs + "2e")
    assert type(copy.deepcopy(ours)) is Irreps and pickle.loads(pickle.dumps(ours)) == ours


def test_other_spellings():
    assert Irreps([(2, "1o"), "0e", Irrep(2, 1), (3, (1, 1))]) == Irreps("2x1o+0e+2e+3x1e")
    assert Irreps.spherical_harmonics(2) == Irrep("0e") + "1o" + 1 * Irrep("2y") and Irreps(o3.Irrep("3o")).lmax == 3


@pytest.mark.parametrize(
    "text", ["1", "2x", "x1o", "1o+", "-1x0e", "2x-1e", "1.5x0e", "2x1O", "1o 2e", [(-1, "0e")], [(1, (1, 0))]], ids=str
)
def test_malformed_irreps(text):
    with pytest.raises(ValueError, match="16x0e"):
        Irreps(text)


@pytest.mark.parametrize("text, message", [("2560e", "degree 2560.*256x0e"), ("99999999999x0e", "99,999,999,999 comp")])
def test_absurd_irreps_parse_but_make_no_product(text, message):
    assert Irreps(text) == o3.Irreps(text)
    with pytest.raises(ValueError, match=f"irreps_in2: .*{message}"):
        FullTensorProduct("0e", text)


def test_a_product_with_more_weights_than_a_kernel_can_address_is_refused():
    with pytest.raises(ValueError, match="8,000,000,000 weights"):
        FullyConnectedTensorProduct("2000x0e", "2000x0e", "2000x0e", shared_weights=False)


@pytest.mark.parametrize("l1", [0, 1, 2, 3, 5, 8, 11])
def test_coefficients_agree_with_e3nn(l1):
    for l2 in (0, 1, 2, 4, 8):
        for l3 in range(abs(l1 - l2), min(l1 + l2, 9) + 1):
            ours, theirs = clebsch_gordan(l1, l2, l3, torch.float64), o3.wigner_3j(l1, l2, l3, dtype=torch.float64)
            theirs = theirs * (ours * theirs).sum().sign() if HAS_OLD_SIGNS else theirs
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14)
    with pytest.raises(ValueError, match="don't couple"):
        clebsch_gordan(l1, 1, l1 + 2)
