"""Hugging Face pipelines. Those that compute on the padding and then discard it get zeros there."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..padded.outputs import padding_is_discarded

# The `postprocess` methods that drop the padded positions.
_DISCARDING = ("TokenClassificationPipeline.postprocess", "QuestionAnsweringPipeline.postprocess")


def is_pipeline(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def adapt(pipeline: Any) -> None:
    """Only its own calls change, since other code may share its model."""
    if type(pipeline).postprocess.__qualname__ in _DISCARDING and "forward" not in vars(pipeline):
        pipeline.forward = functools.partial(forward_with_zeros, pipeline)


def restore(pipeline: Any) -> None:
    if getattr(pipeline.forward, "func", None) is forward_with_zeros:
        del pipeline.forward


def forward_with_zeros(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    with zeros_at_padding():
        return type(pipeline).forward(pipeline, *args, **kwargs)


@contextlib.contextmanager
def zeros_at_padding() -> Iterator[None]:
    before = padding_is_discarded.set(True)
    try:
        yield
    finally:
        padding_is_discarded.reset(before)
