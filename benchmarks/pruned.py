"""Pruned matrices, and the products that gapless is compared with."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import gapless as gl

BERT = "google-bert/bert-base-uncased"
LAYERS = {"768x768": "attention.self.query", "3072x768": "intermediate.dense", "768x3072": "output.dense"}
Product = Callable[[torch.Tensor], torch.Tensor]


@functools.cache
def _encoder() -> nn.Module:
    import transformers

    return transformers.AutoModel.from_pretrained(BERT).encoder.requires_grad_(False)


@functools.lru_cache(maxsize=40)
def bert_weight(shape: str, layer: int, sparsity: float, block: tuple[int, int]) -> torch.Tensor:
    linear = gl.sparse.SparseLinear.from_dense(_encoder().get_submodule(f"layer.{layer}.{LAYERS[shape]}"))
    return gl.sparse.prune(linear, sparsity, block).weight.clone()


def linear_of(weight: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def onednn(weight: torch.Tensor) -> Product:
    """With the weight packed beforehand, as `torch.compile` does when it freezes a model."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def bfloat16(weight: torch.Tensor) -> Product:
    half = weight.bfloat16()
    return lambda x: F.linear(x.bfloat16(), half)


def torch_csr(weight: torch.Tensor) -> Product:
    matrix = weight.to_sparse_csr()
    indices = matrix.crow_indices().int(), matrix.col_indices().int()
    return _tokens_last(torch.sparse_csr_tensor(*indices, matrix.values(), weight.shape).matmul)


def torch_bsr(weight: torch.Tensor, side: int) -> Product:
    """torch takes square blocks only."""
    return _tokens_last(weight.to_sparse_bsr((side, side)).matmul)


def scipy_csr(weight: torch.Tensor) -> Product:
    import scipy.sparse

    matrix = scipy.sparse.csr_array(weight.numpy())
    return _tokens_last(lambda x: torch.from_numpy(matrix @ x.numpy()))


def mkl(weight: torch.Tensor) -> Product:
    for library in Path(sys.prefix, "lib").glob("libmkl_rt.so*"):  # where pip puts it
        os.environ.setdefault("MKL_RT", str(library))
    os.environ.setdefault("MKL_THREADING_LAYER", "GNU")  # torch's threads: a second pool would fight them
    import scipy.sparse
    from sparse_dot_mkl import dot_product_mkl

    matrix = scipy.sparse.csr_matrix(weight.numpy())
    return _tokens_last(lambda x: torch.from_numpy(dot_product_mkl(matrix, x.numpy())))


def _tokens_last(multiply: Product) -> Product:
    """The peers want `(features, tokens)`. They get it free: each input is transposed once, and results are views."""
    transposed = functools.cache(lambda x: x.T.contiguous() if len(x) > 1 else x[0])
    return lambda x: multiply(transposed(x)).view(-1, len(x)).T


DENSE: dict[str, Callable[[torch.Tensor], Product]] = {"dense": linear_of, "dense, oneDNN": onednn}
PEERS: dict[str, Callable[[torch.Tensor], Product]] = {"MKL": mkl, "torch CSR": torch_csr, "SciPy": scipy_csr}
