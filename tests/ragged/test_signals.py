"""Images, sounds and recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import gapless as gl
from gapless.kernels import window
from gapless.kernels.window import reference
from tests.backends import on_every_backend
from tests.oracle import assert_matches_items, randn

SOUNDS, IMAGES, VOLUMES = [(6, 11), (6, 5), (6, 8)], [(6, 7, 9), (6, 10, 5), (6, 6, 6)], [(6, 4, 5, 3), (6, 3, 3, 6)]
LAYERS = """
nn.Conv{n}d(6, 4, 1)
nn.Conv{n}d(6, 4, 1, stride=2)
nn.Conv{n}d(6, 4, 3, padding=1, bias=False)
nn.Conv{n}d(6, 4, 2, stride=3, padding=2, dilation=2, groups=2)
nn.Conv{n}d(6, 6, 3, padding="same", groups=6, padding_mode="reflect")
nn.Conv{n}d(6, 6, 2, stride=3, padding=2, dilation=2, groups=6)
nn.Conv{n}d(6, 9, 2, padding="same", dilation=3)
nn.Sequential(nn.Conv{n}d(6, 3, 1), nn.Conv{n}d(3, 11, 3, padding="valid"))
nn.ConvTranspose{n}d(6, 4, 3, stride=2, padding=1, output_padding=1)
nn.ConvTranspose{n}d(6, 4, 2, stride=3, dilation=2, groups=2)
nn.Sequential(nn.ReLU(), nn.MaxPool{n}d(3, 2, 1))
nn.MaxPool{n}d(2, dilation=2, ceil_mode=True)
nn.AvgPool{n}d(3, 2, 1, ceil_mode=True)
nn.AvgPool{n}d(3, 2, 1, count_include_pad=False)
nn.LPPool{n}d(2, 2)
nn.AdaptiveAvgPool{n}d(1)
nn.AdaptiveAvgPool{n}d(4)
nn.AdaptiveMaxPool{n}d(1)
nn.AdaptiveMaxPool{n}d(3)
nn.Upsample(scale_factor=2)
nn.Upsample(scale_factor=1.3, mode="nearest-exact")
nn.Upsample(size=4, mode="area")
nn.Upsample(scale_factor=1.7, mode={linear!r})
nn.Upsample(size=7, mode={linear!r}, align_corners=True)
nn.ConstantPad{n}d(2, 1.5)
nn.BatchNorm{n}d(6).eval()
nn.InstanceNorm{n}d(6, affine=True)
nn.GroupNorm(3, 6)
"""


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("source", LAYERS.strip().splitlines())
@pytest.mark.parametrize("shapes", [SOUNDS, IMAGES, VOLUMES], ids=["sounds", "images", "volumes"])
def test_layers_match_each_item_alone(source, shapes):
    axes = len(shapes[0]) - 1
    layer = eval(source.format(n=axes, linear=["linear", "bilinear", "trilinear"][axes - 1])).double()
    assert_matches_items(layer, randn(shapes), parameters=list(layer.parameters()))


@pytest.mark.parametrize("shapes", [[(6, 4, 7), (6, 9, 7)], [(6, 5, 5)]], ids=["one width", "one image"])
@pytest.mark.parametrize("ragged_dims", [None, 1, (1, 2)])
def test_a_static_spatial_dim_is_promoted(shapes, ragged_dims):
    conv = nn.Conv2d(6, 2, 3, stride=2, padding=1).double()

    def fn(x):
        return F.interpolate(conv(x), size=x.shape[2:], mode="bicubic") + x[:, :2]

    assert_matches_items(fn, randn(shapes), ragged_dims=ragged_dims, parameters=list(conv.parameters()))


def test_a_window_as_large_as_the_item_pools_all_of_it():
    assert_matches_items(lambda x: F.max_pool1d(x, x.size(2)), randn(SOUNDS))
    assert_matches_items(lambda x: F.avg_pool2d(x, x.shape[2:]), randn(IMAGES))


def test_pixels_shuffle_within_each_image():
    assert_matches_items(
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)), randn([(4, 2, 6), (4, 4, 2)]), ragged_dims=(1, 2)
    )


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("channels", "outputs", "size"), [(3, 70, 11), (100, 290, 3), (600, 33, 1)])
def test_wide_convolutions_in_several_blocks(dtype, channels, outputs, size):
    weight = torch.randint(-1, 2, (outputs, channels, size, size)).to(dtype)  # small integers: every sum is exact
    images = [torch.randint(-1, 2, (channels, *shape)).to(dtype) for shape in ((19, 12), (0, 5), (7, 23))]
    ours = F.conv2d(gl.pack(images), weight, padding=size // 2)
    assert not ours[1].numel()
    for item in (0, 2):
        assert torch.equal(ours[item], F.conv2d(images[item].double(), weight.double(), padding=size // 2).to(dtype))


@torch.no_grad()
def test_large_batches_in_inference_match_each_item_alone():
    norm = nn.BatchNorm2d(64).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    images = randn([(64, 100, 120), (64, 90, 70)], dtype=torch.float32)
    assert_close(list(F.relu(norm(gl.pack(images)))), [F.relu(norm(image[None]))[0] for image in images])


def test_batch_norm_trains_on_real_elements_only():
    x, ours, theirs = gl.pack(randn(IMAGES), (1, 2)), nn.BatchNorm2d(6).double(), nn.BatchNorm1d(6).double()
    assert_close(ours(x).values(), theirs(x.values()))
    assert_close(ours.state_dict(), theirs.state_dict())


@on_every_backend
def test_nan_stays_in_its_image_and_a_small_image_is_named():
    images, net = randn(IMAGES), nn.Sequential(nn.Conv2d(6, 2, 3, padding=1), nn.MaxPool2d(3, 2, 1)).double()
    images[1].fill_(torch.nan)
    assert [bool(y.isnan().any()) for y in net(gl.pack(images))] == [False, True, False]
    with pytest.raises(ValueError, match=r"item 1, of size \[10, 5\]"):
        F.max_pool2d(gl.pack(images), 6)


def test_a_convolution_in_several_runs_has_first_and_second_derivatives(monkeypatch):
    monkeypatch.setattr(window, "_CHUNK_BYTES", 0)
    conv = nn.Conv2d(2, 3, 3, padding=1).double()
    assert_matches_items(conv, randn([(2, 20, 19), (2, 11, 30)]), parameters=list(conv.parameters()))
    inputs = [x.requires_grad_() for x in (*randn([(2, 3, 2), (2, 1, 3)]), conv.weight.detach())]
    assert torch.autograd.gradgradcheck(lambda a, b, w: F.conv2d(gl.pack([a, b]), w, padding=1).values(), inputs)


@on_every_backend
@given(st.data(), st.integers(1, 2), st.sampled_from([1, 3, 8, 19]))
def test_unfold_matches_its_reference_for_any_geometry(data, axes, channels):
    def draw(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))

    cells, windows = (torch.tensor([draw(0, 13) for _ in range(3)]) for _ in range(2))
    totals = [int(sizes.prod(1).sum()) for sizes in (cells, windows)]
    geometry = window.Geometry(cells, windows, draw(1, 3), draw(1, 3), draw(-1, 3), draw(1, 2), *totals)
    x = torch.randn(totals[0], channels, requires_grad=True)
    ours = window.unfold(x, geometry, 7.0)
    theirs, seed = reference.unfold(x, geometry, 7.0, 0, len(ours)), torch.randn_like(ours)
    assert_close((ours, torch.autograd.grad(ours, x, seed)), (theirs, torch.autograd.grad(theirs, x, seed)))
    with pytest.raises(ValueError, match="don't fit"):
        window.unfold(torch.zeros(len(x) + 1, channels), geometry)


@pytest.mark.parametrize("source", ["LSTM", "GRU", "RNN", "LSTM, proj_size=2", "RNN, nonlinearity='relu'"])
@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_recurrent_layers_match_each_item_alone(source, bidirectional, batch_first):
    kind, _, extra = source.partition(", ")
    layer = eval(f"nn.{kind}(3, 5, 2, batch_first={batch_first}, bidirectional={bidirectional}, {extra})").double()

    def fn(x, start):
        start = start.transpose(0, 1).contiguous()
        initial = (start[..., : layer.proj_size or 5], start) if kind == "LSTM" else start
        output, final = layer(x if batch_first else x.transpose(0, 1), initial)
        states = [state.transpose(0, 1) for state in (final if kind == "LSTM" else [final])]
        return output if batch_first else output.transpose(0, 1), *states

    start = torch.randn(4, 4 if bidirectional else 2, 5).double()
    assert_matches_items(fn, randn([3, 6, 1, 6], 3), start, parameters=list(layer.parameters()))


@pytest.mark.parametrize("sizes", [[0, 2], [0, 0]])
def test_an_empty_item_keeps_its_initial_state(sizes):
    start = torch.randn(1, 2, 5)
    output, final = nn.GRU(3, 5, batch_first=True)(gl.pack(randn(sizes, 3, dtype=torch.float32)), start)
    assert output.lengths().tolist() == sizes and output.size(2) == 5 and torch.equal(final[:, 0], start[:, 0])


def test_packed_sequences_convert_both_ways():
    items = randn([3, 6, 1, 6], 2)
    x, theirs = gl.pack(items), rnn.pack_sequence(items, enforce_sorted=False)
    assert_close(x.to_packed_sequence(), theirs)
    assert_close(x.transpose(0, 1).to_packed_sequence(), theirs)
    assert torch.equal(gl.pack(theirs), x) and torch.equal(gl.pack(rnn.pack_sequence(items[1:3])), x[1:3])


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_convert_both_ways(layout):
    items = [item.requires_grad_() for item in randn([3, 0, 4], 2)]
    x = gl.pack(torch.nested.as_nested_tensor(items, layout=layout))
    assert_close(list(x.to_nested().unbind()), items)
    assert torch.equal(gl.pack(x.mT.to_nested()), x.mT)
    (x.to_nested().values() * 2).sum().backward()
    assert (items[2].grad == 2).all()


@pytest.mark.parametrize("outputs", [5, 64])
@pytest.mark.parametrize("sizes", [[3], [4, 6]])
def test_a_convolution_with_no_bias_can_be_changed_in_place(outputs, sizes):
    layer = nn.Conv1d(3, outputs, 3, bias=False).double()
    assert_matches_items(lambda x: layer(x).relu_(), randn([(3, n) for n in sizes]), ragged_dims=1)
