import pytest

from tests.opinfo import LOOPED, OPS, WRONG, Gapless, outcomes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OPS)
def test_no_op_is_silently_wrong(name):
    assert not outcomes(name, Gapless(), limit=6)[WRONG]


def test_the_run_notices_a_wrong_answer():
    class Padding(Gapless):
        def pack(self, items, dim):
            return super().pack(items, dim).padded()

    assert outcomes("softmax", Padding(), limit=6)[WRONG] and outcomes("softmax", Gapless(), limit=6)[LOOPED]
