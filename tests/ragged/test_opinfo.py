import pytest

from gapless.ragged.dispatch import RULES, name_of
from tests.opinfo import LOOPED, OPS, WRONG, Gapless, outcomes

pytestmark = pytest.mark.slow
RULED = set(map(name_of, RULES))  # the other ops share one route, item by item, and are left to the long run


@pytest.mark.parametrize(
    "name",
    [
        name if op.name.split(".")[-1] in RULED else pytest.param(name, marks=pytest.mark.long)
        for name, op in OPS.items()
    ],
)
def test_no_op_is_silently_wrong(name):
    assert not outcomes(name, Gapless(), limit=6)[WRONG]


def test_the_run_notices_a_wrong_answer():
    class Padding(Gapless):
        def pack(self, items, dim):
            return super().pack(items, dim).padded()

    assert outcomes("softmax", Padding(), limit=6)[WRONG] and outcomes("softmax", Gapless(), limit=6)[LOOPED]
