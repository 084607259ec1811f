"""Any module in ONNX Runtime and OpenVINO, and a BERT in CTranslate2: in fp32 or int8, on torch's number of threads."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

Inputs = dict[str, torch.Tensor]
Run = Callable[[Inputs], torch.Tensor]


class Onnx:
    """A module that takes these inputs and gives one tensor. `axes` names the dims that vary."""

    def __init__(self, module: nn.Module, example: Inputs, axes: dict[int, str]) -> None:
        os.environ.setdefault("CI", "true")  # OpenVINO then sends no usage statistics
        self._module, self._example, self._axes, self._folder = module, example, axes, tempfile.TemporaryDirectory()

    @functools.cached_property
    def path(self) -> Path:
        path, names = Path(self._folder.name, "plain.onnx"), list(self._example)
        options: dict[str, Any] = {"input_names": names, "dynamic_axes": dict.fromkeys(names, self._axes)}
        torch.onnx.export(self._module.eval(), tuple(self._example.values()), path, dynamo=False, **options)
        return path

    def onnx_runtime(self, config: Any = None, int8: bool = False) -> Run:
        """With a Transformer's config, after the fusions of its offline optimiser."""
        import onnxruntime

        path = self.path
        if config is not None:
            from onnxruntime.transformers.optimizer import optimize_model

            path = path.with_name("fused.onnx")
            sizes = config.num_attention_heads, config.hidden_size
            optimize_model(str(self.path), "bert", *sizes, opt_level=0).save_model_to_file(str(path))
        if int8:
            import onnx
            from onnxruntime import quantization

            exact, path, types = path, path.with_suffix(".int8"), {"DefaultTensorType": onnx.TensorProto.FLOAT}
            ops = ["MatMul", "Attention"]
            quantization.quantize_dynamic(exact, path, ops, per_channel=True, reduce_range=True, extra_options=types)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or they would slow the next contender
        session = onnxruntime.InferenceSession(path, options)
        return lambda inputs: torch.from_numpy(session.run(None, _arrays(inputs))[0])

    def openvino(self, calibration: list[Inputs] | None = None) -> Run:
        """With examples to calibrate on, in int8."""
        import openvino

        model = openvino.Core().read_model(self.path)
        if calibration:
            import nncf

            samples, kind = nncf.Dataset(list(map(_arrays, calibration))), nncf.ModelType.TRANSFORMER
            model = nncf.quantize(model, samples, model_type=kind, subset_size=len(calibration))
        options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        options |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
        return lambda inputs: torch.from_numpy(request.infer(_arrays(inputs), share_inputs=True)[0])


def ctranslate2_means(name: str, precision: str = "float32", most: int | None = None) -> Run:
    """The mean of each item's last hidden states, or of the first `most`. It has no converter for MPNet."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        encoder = ctranslate2.Encoder(folder, compute_type=precision, intra_threads=torch.get_num_threads())

    def run(inputs: Inputs) -> torch.Tensor:
        ids, lengths = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy().sum(1).tolist()
        items = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
        hidden = np.asarray(encoder.forward_batch(items).last_hidden_state)
        return torch.from_numpy(
            np.stack([row[: most or length].mean(0) for row, length in zip(hidden, lengths, strict=True)])
        )

    return run


def _arrays(inputs: Inputs) -> dict[str, Any]:
    return {name: x.numpy() for name, x in inputs.items()}
