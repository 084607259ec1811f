"""What gapless takes from e3nn, transformers, llvmlite and Triton beyond their documents still holds.

PyTorch's is in test_torch_private.py, and the potentials' in tests/potentials.
"""

import copy

import pytest
import torch

from gapless import jit
from gapless.adapters.outputs import replace_tensors
from gapless.equivariant.runner import RUNNER
from tests.products import o3, quick_e3nn


def cross_product():
    with quick_e3nn(torch.float32):
        return o3.TensorProduct("1o", "1o", "1e", [(0, 0, 0, "uvu", True)])


def test_e3nn_hands_a_products_operands_to_one_submodule():
    product, (x, y), calls = cross_product(), torch.randn(2, 5, 3), []
    getattr(product, RUNNER).register_forward_hook(lambda _, operands, out: calls.append((*operands, out)))
    out = product(x, y)
    assert [list(map(id, call)) for call in calls] == [list(map(id, (x, y, product.weight, out)))]


def test_e3nn_reads_its_coefficients_from_buffers_named_by_degree():
    product, (x, y) = cross_product(), torch.randn(2, 5, 3)
    expected = -product(x, y)
    product.state_dict()[f"{RUNNER}._w3j_1_1_1"].neg_()
    torch.testing.assert_close(product(x, y), expected)


def test_e3nn_copies_a_submodule_as_usual_once_it_is_off_its_list():
    product = cross_product()
    product.__codegen__.remove(RUNNER)
    setattr(product, RUNNER, torch.nn.Identity())
    assert type(getattr(copy.deepcopy(product), RUNNER)) is torch.nn.Identity


def test_e3nns_radial_layers_have_the_class_and_the_attributes_that_are_read():
    from e3nn.nn import FullyConnectedNet

    (layer,) = FullyConnectedNet([2, 3], variance_in=4, variance_out=5)
    assert (type(layer).__module__, type(layer).forward.__qualname__) == ("e3nn.nn._fc", "_Layer.forward")
    assert (layer.h_in, layer.var_in, layer.var_out, layer.act, layer.weight.shape) == (2, 4, 5, None, (2, 3))


def test_a_transformers_cache_keeps_its_tensors_in_attributes():
    library, x = pytest.importorskip("transformers"), torch.ones(1, 1, 2, 4)
    caches = library.DynamicCache(), library.DynamicCache()
    for cache in caches:
        cache.update(x, x, 0)
    both = replace_tensors(library.EncoderDecoderCache(*caches), lambda path, x: -x)
    for cache in (both.self_attention_cache, both.cross_attention_cache):
        assert [t.sum().item() for t in cache.update(x[:, :, :0], x[:, :, :0], 0)] == [-8, -8]


def test_llvmlite_prints_string_attributes_and_a_loop_node_that_starts_with_itself():
    k = jit.Builder("probe", jit.current_target())
    with k.tasks(), k.loop(0, k.integer("size")):
        pass
    lines = k.finish().splitlines()
    assert any(line.startswith("define") and '"tune-cpu"=' in line and '"no-builtins"' in line for line in lines)
    assert any(f"!{{ {line.split()[0]}, " in line for line in lines if line.startswith("!"))


def test_triton_reads_a_kernels_source_from_the_line_cache():
    pytest.importorskip("triton")
    from triton.runtime import JITFunction

    from gapless.jit.gpu import generated

    source = "def probe(x, size: tl.int32):\n    tl.store(x, size)\n"
    assert JITFunction(generated(source, "probe").function.fn).src == source
