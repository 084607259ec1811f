import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

import gapless as gl
from tests.oracle import lengths, offsets_of, randn


@given(lengths())
def test_every_constructor_gives_the_same_batch(sizes):
    items = randn(sizes, 3)
    padded = torch.nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=7)
    left = torch.nn.utils.rnn.pad_sequence(items, batch_first=True, padding_side="left")
    mask = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    batches = [
        gl.pack(items),
        gl.from_padded(padded, sizes),
        gl.from_padded(padded.mT.contiguous().mT, torch.tensor(sizes)),
        gl.from_padded(padded, mask),
        gl.from_padded(left, mask.flip(1)),
        gl.from_packed(torch.cat(items), offsets_of(sizes).int()),
    ]
    for x in batches:
        assert isinstance(x, gl.RaggedTensor) and isinstance(x, torch.Tensor)
        assert x.shape == padded.shape and len(x) == len(sizes) and x.numel() == 3 * sum(sizes)
        assert x.lengths().tolist() == sizes and x.offsets().tolist() == offsets_of(sizes).tolist()
        assert type(x.values()) is torch.Tensor
        assert_close((x.values(), list(x), x.padded(7), x.mask()), (torch.cat(items), items, padded, mask))
        assert x.occupancy == pytest.approx(mask.double().mean().item() if mask.numel() else 1)
        assert torch.equal(x + batches[0], 2 * x)


def test_any_dim_whose_sizes_differ_is_ragged():
    items = randn([(2, 3, 4), (1, 3, 2)])
    x = gl.pack(items)
    assert x.shape == (2, 2, 3, 4) and x.values().shape == (10, 3) and x.lengths().tolist() == [[2, 4], [1, 2]]
    assert x.mask().shape == (2, 2, 4) and x.occupancy == 10 / 16
    assert_close(list(x.unbind()), items)
    assert_close(x.padded()[1, :1, :, :2], items[1])
    flipped = x.transpose(1, 3)
    assert flipped.lengths().tolist() == [[4, 2], [2, 1]]
    assert_close(flipped.values(), gl.pack([item.transpose(0, 2) for item in items]).values())
    assert torch.equal(gl.from_padded(x.padded().mT, x.lengths()), x.mT)


def test_from_packed_shares_memory_but_leaves_its_arguments_alone():
    values, offsets = torch.zeros(5, 2), torch.tensor([0, 2, 5])
    x = gl.from_packed(values, offsets)
    x += 1
    offsets[1] = 4
    x.offsets().zero_()
    assert type(values) is torch.Tensor and values.sum() == 10 and x.lengths().tolist() == [2, 3]


def test_gradients_flow_through_pack_unbind_and_padded():
    def fn(a, b):
        x = gl.from_padded(gl.pack([a, b]).padded() * 2, [2, 3])
        return (*x.unbind(), x.values(), x.transpose(0, 1).padded())

    inputs = [item.requires_grad_() for item in randn([2, 3], 2)]
    assert torch.autograd.gradcheck(fn, inputs) and torch.autograd.gradgradcheck(fn, inputs)


def test_gradients_and_hooks_are_ragged():
    x, seen = gl.pack(randn([2, 3], 2)).requires_grad_(), []
    y = x.transpose(1, 2) * 3
    y.register_hook(lambda grad: seen.append(grad.shape) or grad * 2)
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    y.backward(torch.ones(2, 2, 3, dtype=torch.float64))
    assert seen == [(2, 2, 3)] * 2
    assert torch.equal(grad, torch.full_like(x, 6)) and torch.equal(x.grad, grad)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save({"x": x}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["x"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_copies_are_equal_and_independent(duplicate):
    x = gl.pack(randn([(2, 3, 4), (0, 3, 2), (1, 3, 1)])).transpose(0, 3).detach().requires_grad_()
    twin = duplicate(x)
    assert torch.equal(twin, x) and twin.requires_grad and twin.is_leaf
    twin.detach().zero_()
    assert x.abs().sum() > 0


def test_saved_format_1_still_opens():
    from gapless.ragged.tensor import _restore  # the name that saved files hold

    x = _restore(1, torch.arange(6.0).view(3, 2), [[1, 2]], (-1, -2, 0), False)
    assert x.tolist() == [[[0], [1]], [[2, 4], [3, 5]]]
    with pytest.raises(ValueError, match="Upgrade"):
        _restore(2, torch.zeros(3), [[1, 2]], (-1, 0), False)
    with pytest.raises(ValueError, match="damaged"):
        _restore(1, torch.zeros(3), [[2, 2]], (-1, 0), False)


def test_to_changes_dtype_and_device():
    x = gl.pack(randn([2, 3], 2))
    assert x.to(torch.float16).dtype == torch.float16 and x.to("cpu") is x
    moved = x.to("meta")
    assert moved.is_meta and moved.shape == (2, 3, 2) and moved.offsets().is_meta
    assert type(torch.zeros(2).to(x)) is torch.Tensor


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs an accelerator")
def test_pinning_keeps_the_batch():
    x = gl.pack(randn([2, 3], 2))
    assert x.pin_memory().is_pinned() and torch.equal(x.pin_memory(), x)


def test_repr_shows_shape_lengths_and_values():
    x = gl.pack([torch.tensor([1, 2, 3]), torch.tensor([4])])
    assert (
        repr(x)
        == f"{x}"
        == (
            "RaggedTensor(shape=(2, <=3), lengths=[3, 1], occupancy=67%, dtype=torch.int64,\n"
            "  values=tensor([1, 2, 3, 4]))"
        )
    )
    assert "lengths=[1, 1, 1, 1, 1, 1, ...]" in repr(gl.pack([torch.zeros(1)] * 100))


def test_a_layout_first_used_in_inference_mode_still_trains():
    table, x = torch.randn(1, 4, 2, requires_grad=True), gl.pack(randn([4, 1], 2, dtype=torch.float32))
    with torch.inference_mode():
        (x + table).mean(1), x.padded()
    ((x + table).mean(1).sum() + (x + table).padded().sum()).backward()
    assert table.grad[0, :, 0].tolist() == [3.25, 1.25, 1.25, 1.25]


Z = torch.zeros


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.pack([]), "no items"),
        (lambda: gl.pack([Z(2), [1.0]]), "item 1 must be a dense tensor, not a list"),
        (lambda: gl.pack([Z(()), Z(())]), "item 0 needs at least 1 dims"),
        (lambda: gl.pack([Z(2, 3), Z(2)]), "rank: item 1 has 1 .* item 0 has 2"),
        (lambda: gl.pack([Z(2), Z(2).double()]), "item 1 has torch.float64 .* item 0 has torch.float32"),
        (lambda: gl.pack([Z(2), Z(2, device="meta")]), "item 1 has meta .* item 0 has cpu"),
        (lambda: gl.pack([Z(2, 3), Z(1, 4)], ragged_dims=0), "item 1 has size 4 and item 0 has 3"),
        (lambda: gl.pack([Z(2)], ragged_dims=1), "ragged_dims"),
        (lambda: gl.from_packed(Z(5), [0, 3, 2, 5]), "item 1 starts at 3 and ends at 2"),
        (lambda: gl.from_packed(Z(5), [0, 3, 7]), "item 1 ends at 7 and there are 5"),
        (lambda: gl.from_packed(Z(5), [0, 3]), "item 0 ends at 3 and there are 5"),
        (lambda: gl.from_packed(Z(5), [0]), "there are 5"),
        (lambda: gl.from_packed(Z(5), [1, 5]), "start at 0"),
        (lambda: gl.from_packed(Z(5), [0.0, 5.0]), "int64 or int32"),
        (lambda: gl.from_padded(Z(2, 4), [1, -1]), "item 1 has length -1, outside 0 to the padded size 4"),
        (lambda: gl.from_padded(Z(2, 4), [5, 1]), "item 0 has length 5"),
        (lambda: gl.from_padded(Z(2, 4), [1]), "one for each item"),
        (lambda: gl.from_padded(Z(2, 4), torch.ones(2, 4).long()), r"mask\.bool\(\)"),
        (lambda: gl.from_padded(Z(2, 4), Z(2, 3).bool()), r"\(2, 3\).*\(2, 4\)"),
        (lambda: gl.pack([Z(2)]) + gl.pack([Z(1), Z(1)]), "1 and 2 items"),
        (lambda: gl.RaggedTensor([1]), "gapless.pack"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
