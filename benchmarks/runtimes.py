"""A Hugging Face classifier in ONNX Runtime and in OpenVINO, on torch's number of threads."""

import functools
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

Batch = dict[str, torch.Tensor]
Logits = Callable[[Batch], torch.Tensor]
_INPUTS = ["input_ids", "attention_mask"]


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class Exported:
    """The model as ONNX files, each made when it is first asked for."""

    def __init__(self, model: nn.Module) -> None:
        os.environ.setdefault("CI", "true")  # OpenVINO then sends no usage statistics
        self._model, self._folder = model, tempfile.TemporaryDirectory()

    @functools.cached_property
    def plain(self) -> Path:
        path, mask = Path(self._folder.name, "plain.onnx"), torch.ones(2, 9, dtype=torch.int64).tril(6)
        axes = dict.fromkeys(_INPUTS, {0: "batch", 1: "length"})  # noqa: RUF024
        file, model = io.BytesIO(), Classifier(self._model).eval()
        torch.onnx.export(model, (mask * 999, mask), file, input_names=_INPUTS, dynamic_axes=axes, dynamo=False)
        path.write_bytes(file.getvalue())
        return path

    @functools.cached_property
    def int8(self) -> Path:
        from onnxruntime import quantization

        quantization.quantize_dynamic(self.plain, path := self.plain.with_name("int8.onnx"), per_channel=True)
        return path

    def onnx_runtime(self, precision: str) -> Logits:
        """It has no bf16 kernels for x86. Its threads sleep between calls, or they would slow the next contender."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self.int8 if precision == "int8" else self.plain, options)
        return lambda batch: torch.from_numpy(session.run(None, _arrays(batch))[0])

    def openvino(self, precision: str, calibration: list[Batch]) -> Logits:
        import openvino

        core = openvino.Core()
        model = core.read_model(self.plain)
        if precision == "int8":
            import nncf

            samples = nncf.Dataset(
                [{name: x[n : n + 1] for name, x in _arrays(calibration[0]).items()} for n in range(16)]
            )
            model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=16)
        options = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32", "PERFORMANCE_HINT": "LATENCY"}
        options |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        compiled = core.compile_model(model, "CPU", options)
        return lambda batch: torch.from_numpy(compiled(_arrays(batch))[0])


def _arrays(batch: Batch) -> dict[str, Any]:
    return {name: batch[name].numpy() for name in _INPUTS}
