"""The PyTorch around a model: compilation, transforms, hooks and several processes."""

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
    assert seen == [(2, 5, 4), (7, 4)]  # a module's backward hook gets packed gradients
    assert torch.equal(x.grad, expected)


def test_a_custom_function_gets_ragged_inputs_and_packed_gradients():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return 3 * x.values() ** 2 * grad

    x = gl.pack(randn([2, 5], 3)).requires_grad_()
    Cube.apply(x).mean(1).sum().backward()
    assert_close(x.grad.values(), (3 * x**2 / x.size(1)).values())
