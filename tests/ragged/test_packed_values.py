"""Nothing is handed the packed values in place of the batch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gapless as gl
from tests.functions import FUNCTIONS
from tests.oracle import assert_matches_items, randn, run_python

CALLS = """
Softmax.apply(x, 1), Softmax.apply(x.mT, 2), Centre.apply(x, 1), Reverse.apply(x, 1)
Cube.apply(x), Cube.apply(x[:, 1:]), Mean.apply(x, 1), Product.apply(x, y)
checkpoint(lambda a: Softmax.apply(a * (1 / a.size(1)), 1), x, use_reentrant=False)
checkpoint(lambda a: (a * (y.detach() / 2)).sum((1, 2)), x, use_reentrant=False)
scripted_mean(x, 1)
torch.autograd.Variable(x), x * torch.autograd.Variable(torch.arange(x.size(1)), requires_grad=False).flip(0)[:, None]
torch.tensor(x), torch.tensor(data=x), torch.as_tensor(x, dtype=torch.float32)
torch.asarray(y.detach(), copy=True), x.new_tensor(y)
"""


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning", "ignore:To copy construct")
@pytest.mark.parametrize("source", CALLS.strip().splitlines())
def test_matches_each_item_alone(source):
    def fn(x, y):
        return eval(source, {"torch": torch, "x": x, "y": y, **FUNCTIONS})

    assert_matches_items(fn, randn([3, 5, 2], 4), randn([3, 5, 2], 4))


def test_a_custom_function_has_each_items_second_derivative():
    def fn(x):
        (grad,) = torch.autograd.grad((FUNCTIONS["Softmax"].apply(x, 1) * x).sum(), x, create_graph=True)
        return grad

    assert_matches_items(fn, randn([3, 5, 2], 4))


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
def test_a_custom_function_works_under_torch_func():
    def loss(x):
        return FUNCTIONS["Cube"].apply(x).mean(1).sum()

    items = randn([3, 5], 4)
    expected = [torch.func.grad(loss)(item[None])[0] for item in items]
    assert_close(list(torch.func.grad(loss)(gl.pack(items)).unbind()), expected)


def test_a_backward_that_returns_packed_values_is_refused():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.values() * 2)

    with pytest.raises(ValueError, match="dense gradient of shape"):
        Double.apply(gl.pack(randn([3, 5], 4)).requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning", "ignore:.*torch.jit.*:DeprecationWarning")
def test_a_scripted_module_matches_each_item_alone():
    model = torch.nn.Sequential(torch.nn.Softmax(1), torch.nn.Linear(4, 2)).double()
    assert_matches_items(torch.jit.script(model), randn([3, 5], 4), parameters=model.parameters(), alone=model)


def test_the_legacy_constructor_refuses_what_differs_between_the_items():
    x = gl.pack([torch.ones(3), torch.ones(2)])
    for uneven in (x, torch.ones(x.size(1))):
        with pytest.raises(TypeError, match="drop the lengths"):
            torch.Tensor(uneven)
    assert torch.equal(torch.Tensor(x.values()), torch.ones(5))


@pytest.mark.parametrize(
    "source",
    ["x.data_ptr()", "x.untyped_storage()", "x.stride()", "x.numpy()", "torch.from_dlpack(x)", "np.asarray(x)"],
)
def test_the_memory_is_not_handed_out(source):
    with pytest.raises(ValueError, match=r"\.values\(\)"):
        eval(source, {"torch": torch, "np": pytest.importorskip("numpy"), "x": gl.pack(randn([3, 5], 4))})


@pytest.mark.parametrize(
    "source",
    [
        "rows[torch.arange(3) * x.max_length]", "rows[5]", "rows[-1]", "rows[5:]", "rows.narrow(0, 5, 2)",
        "rows.index_select(0, torch.tensor([0, 5]))", "F.embedding(torch.tensor([5]), rows)", "rows.argmax(0)",
    ],
)  # fmt: skip
def test_row_numbers_that_count_padding_are_refused(source):
    x = gl.pack(randn([3, 5, 4], 4))
    with pytest.raises(ValueError, match="row numbers"):
        eval(source, {"torch": torch, "F": F, "x": x, "rows": x.view(-1, 4)})


def test_row_numbers_that_come_from_the_rows_pick_them():
    def route(x):
        rows = x.view(-1, 4)
        (chosen,) = torch.where(rows[:, 0] > 0)
        return torch.zeros_like(rows).index_add(0, chosen, rows[chosen] * 2).view(x.shape)

    assert_matches_items(route, randn([3, 5, 4], 4))


def test_an_apply_that_was_kept_before_the_first_batch_is_right_or_raises():
    code = """
import torch, gapless as gl
class Sum(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.cumsum(1))
    backward = staticmethod(lambda ctx, grad: grad.flip(1).cumsum(1).flip(1))
class Other(Sum):
    pass
in_global, in_list = Sum.apply, [Other.apply]
for apply in (lambda x: in_global(x), in_list[0], lambda x: Other.apply(x)):
    x = gl.pack([torch.ones(2, 1), torch.ones(1, 1)]).requires_grad_()
    try:
        apply(x).sum().backward()
        print(x.grad.values().flatten().tolist())
    except RuntimeError as error:
        print("refused" if "Write Other.apply(...)" in str(error) else error)
print(in_list[0](torch.ones(1, 2)).tolist())
"""
    right, hidden = "[2.0, 1.0, 1.0]", "refused" if torch.__version__ >= "2.14" else "[2.0, 1.0, 1.0]"
    assert run_python(code).splitlines() == [right, hidden, right, "[[1.0, 2.0]]"]
