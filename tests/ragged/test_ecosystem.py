"""The PyTorch around a model: transforms, hooks and several processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from tests.oracle import randn


@pytest.mark.slow
@pytest.mark.long
def test_ddp_and_fsdp_give_the_gradients_of_one_process():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", Path(__file__).with_name("distributed_worker.py")]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | loopback)
    assert done.stdout.count("gradients agree") == 2, done.stderr


def test_module_hooks_see_ragged_outputs_and_leave_gradients_right():
    model, x, seen = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).double(), gl.pack(randn([2, 5], 3)).requires_grad_(), []
    (expected,) = torch.autograd.grad(model(x).mean(1).sum(), x)
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.shape))
    model[0].register_full_backward_hook(lambda module, grad_in, grad_out: seen.append(grad_out[0].shape))
    model(x).mean(1).sum().backward()
    assert seen == [(2, 5, 4), (2, 5, 4)]
    assert torch.equal(x.grad, expected)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.head = nn.Embedding(32, 16), nn.Linear(16, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True), 2)
        self.double()

    def forward(self, x):
        B, T, C = x.size()
        y = self.encoder(x + self.places(torch.arange(T)), torch.ones(T, T).triu(1).bool())
        y = y.view(B * T, C).tanh().view(B, T, C)
        return self.head(y.sum(1) / T).softmax(1)


def test_func_grad_vjp_and_jvp_match_autograd():
    model, x = Classifier(), gl.pack(randn([3, 5, 1], 16))
    tangent, parameters = torch.randn_like(x), dict(model.named_parameters())

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x)[:, 0].sum()

    leaf = x.clone().requires_grad_()
    *expected, of_input = torch.autograd.grad(loss(parameters, leaf), [*parameters.values(), leaf])
    by_name, ours = torch.func.grad(loss, argnums=(0, 1))(parameters, x)
    assert_close((list(by_name.values()), list(ours)), (expected, list(of_input)))
    assert_close(torch.func.jvp(lambda x: loss(parameters, x), (x,), (tangent,))[1], (of_input * tangent).sum())
    y, pull = torch.func.vjp(lambda x: x.softmax(1), x)
    assert_close(list(pull(tangent)[0]), list(y * (tangent - (y * tangent).sum(1, keepdim=True))))
    assert_close(list(torch.func.jvp(lambda x: x.cumsum(1), (x,), (tangent,))[1]), list(tangent.cumsum(1)))


def test_vmap_works_beside_a_ragged_batch_and_refuses_to_map_over_one():
    x, scales = gl.pack(randn([3, 5], 2)), torch.randn(4, 2).double()
    assert_close(torch.func.vmap(lambda s, x: (x * s).mean(1), (0, None))(scales, x), x.mean(1) * scales[:, None])
    for call in (
        lambda: torch.func.vmap(torch.sum)(x),
        lambda: torch.func.vmap(lambda s: x * s)(scales),
        lambda: torch.func.jacrev(lambda x: x.sum(1))(x),
    ):
        with pytest.raises(ValueError, match="vmap"):
            call()
