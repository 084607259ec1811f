"""Images and sound of mixed sizes: frozen on a ragged batch, beside runtimes that take the items one by one."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl

from .. import peers
from ..harness import OURS, Case, Contender, Context, speedup

LOOP, RUNTIMES = "stock, a loop over the items", ["ONNX Runtime", "OpenVINO"]


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def _case(note: str, model: nn.Module, items: list[torch.Tensor], axes: dict[int, str]) -> Case:
    exported = peers.Onnx(model, {"x": items[0][None]}, axes)

    def looping(make: Callable[[], Any]) -> Contender:
        run = torch.inference_mode()(make())
        return Contender(lambda: [run({"x": item[None]})[0] for item in items], list)

    def ragged(prepare: Callable[[nn.Module], nn.Module]) -> Contender:
        run = torch.inference_mode()(prepare(model))
        return Contender(lambda: run(gl.pack(items)), lambda found: found.unbind())

    contenders = {
        LOOP: partial(looping, lambda: lambda inputs: model(**inputs)),
        "ONNX Runtime": partial(looping, exported.onnx_runtime),
        "OpenVINO": partial(looping, exported.openvino),
        "gapless, ragged, not frozen": partial(ragged, lambda model: model),
        "gapless, frozen, a loop": partial(looping, lambda: (lambda fast: lambda x: fast(**x))(gl.freeze(model))),
        OURS: partial(ragged, gl.freeze),
    }
    targets = [speedup(LOOP, 1.6), speedup(RUNTIMES, 1, "speed over the fastest runtime")]
    return Case(note, contenders, targets, 7, 0, 1e-4, counts_memory=False)


def resnet(context: Context) -> Case:
    import transformers

    model, rng = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), random.Random(0)
    items = [torch.randn(3, rng.randint(160, 320), rng.randint(160, 320)) for _ in range(16)]
    return _case("16 images, each side from 160 to 320.", Logits(model).eval(), items, {2: "height", 3: "width"})


def wav2vec2(context: Context) -> Case:
    import transformers

    model, rng = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), random.Random(0)
    items = [torch.randn(rng.randint(16_000, 96_000)) for _ in range(8)]
    return _case("8 clips of 1 to 6 seconds.", Logits(model).eval(), items, {1: "samples"})


class Conformer(nn.Module):
    """One block (Gulati et al., 2020), with no position encoding. A padded batch needs `padding`."""

    def __init__(self, width: int = 256, heads: int = 4, taps: int = 31) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
            for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention, self.widen = (
            nn.MultiheadAttention(width, heads, batch_first=True),
            nn.Conv1d(width, 2 * width, 1),
        )
        depthwise = nn.Conv1d(width, width, taps, padding=taps // 2, groups=width)
        self.mix = nn.Sequential(depthwise, nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1))

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None = None) -> torch.Tensor:
        x = x + 0.5 * self.first(x)
        y = self.norms[0](x)
        x = x + self.attention(y, y, y, key_padding_mask=padding, need_weights=False)[0]
        y = F.glu(self.widen(self.norms[1](x).mT), 1)
        x = x + self.mix(y if padding is None else y.masked_fill(padding[:, None], 0)).mT
        return self.norms[2](x + 0.5 * self.second(x))


def conformer(context: Context, trains: bool) -> Case:
    lengths = [500, *(int(40 + 400 * (n / 14) ** 1.6) for n in range(15))]
    items, model = [torch.randn(length, 256) for length in lengths], Conformer().eval()
    padded, padding = (
        nn.utils.rnn.pad_sequence(items, batch_first=True),
        torch.arange(500) >= torch.tensor(lengths)[:, None],
    )

    def contender(forward: Callable[[], torch.Tensor]) -> Contender:
        if not trains:
            return Contender(torch.inference_mode()(forward), lambda found: [found])
        parameters = list(model.parameters())
        return Contender(
            lambda: torch.autograd.grad(forward()[:, 0].sum(), parameters),
            lambda found: [torch.cat([x.flatten() for x in found])],
        )

    contenders = {"padded": partial(contender, lambda: model(padded, padding)[~padding])}
    contenders[OURS] = partial(contender, lambda: model(gl.pack(items)).values())
    if not trains:
        fast = gl.freeze(model)
        contenders["gapless, frozen"] = partial(contender, lambda: fast(gl.pack(items)).values())
    note = f"16 items of width 256, occupancy {sum(lengths) / padding.numel():.0%}. gapless is ragged and not frozen."
    return Case(note, contenders, [speedup("padded", 1.7)], 9, 2, 1e-4, counts_memory=False)


CASES = {
    "ResNet-50": resnet,
    "wav2vec2": wav2vec2,
    "a Conformer block, inference": partial(conformer, trains=False),
    "a Conformer block, forward and backward": partial(conformer, trains=True),
}
