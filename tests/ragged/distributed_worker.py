"""Run by torchrun with two processes. Gradients must equal those of one process on the joint batch."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gapless as gl

dist.init_process_group("gloo")
torch.manual_seed(0)
world = dist.get_world_size()
examples = [torch.randint(20, (n,)) for n in torch.randint(1, 30, (41,)).tolist()]
layers = [nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True) for _ in range(2)]
single = nn.Sequential(nn.Embedding(20, 16), *layers, nn.Linear(16, 20)).double()

mine, everyone = list(gl.TokenBatchSampler([len(e) for e in examples], max_tokens=70)), [None] * world
dist.all_gather_object(everyone, mine)
steps = list(zip(*everyone, strict=True))
assert sorted(n for step in steps for batch in step for n in batch) == list(range(len(examples)))

sharded, mesh = copy.deepcopy(single), init_device_mesh("cpu", (world,))
for module in (sharded[1], sharded[2], sharded):
    fully_shard(module, mesh=mesh)
replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(single))

unequal = False
for step in steps[:3]:
    own, joint = (gl.pack(examples[n] for n in batch) for batch in (step[dist.get_rank()], [*step[0], *step[1]]))
    F.cross_entropy(single(joint).mT, joint).backward()  # the gradients accumulate over the steps
    tokens = torch.tensor(own.numel())
    dist.all_reduce(tokens)
    unequal |= tokens != own.numel() * world
    for model in (replicated, sharded):
        (F.cross_entropy(model(own).mT, own, reduction="sum") * world / tokens).backward()
expected = [parameter.grad for parameter in single.parameters()]
torch.testing.assert_close([parameter.grad for parameter in replicated.parameters()], expected)
torch.testing.assert_close([parameter.grad.full_tensor() for parameter in sharded.parameters()], expected)
assert unequal
print("gradients agree")
dist.destroy_process_group()
