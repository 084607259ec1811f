"""Where the compiler meets a ragged batch: as an input, from `from_packed`, and in each op."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import handle_torch_function

from ... import dynamo_private as dynamo
from ...dynamo_private import Trace, Variable, example_of, node_of
from ...kernels.operator import PER_TOKEN
from .. import numbers
from ..construct import from_packed_eagerly
from ..dispatch import name_of
from ..entry import OURS
from ..form import BATCH, STATIC
from ..tensor import RaggedTensor
from .exits import finish
from .frame import Frame
from .operands import NUMBERS
from .rehearsal import Untraceable

_OF_THE_VALUES = {
    "dtype", "device", "layout", "requires_grad", "itemsize", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu",
    "is_nested", "is_sparse", "is_quantized", "is_mkldnn",
}  # fmt: skip
_COMPUTED = {"shape", "ndim", "max_length", "T", "mT", "H", "mH", "real", "imag"}
# While it is traced, this code builds general masks, which a ragged batch can't index.
_NEED_VALUES = ("transformers.masking_utils", "transformers.utils.import_utils")
# These would change a sample, or describe it, and not the real tensor.
_NOT_REHEARSED = {
    "requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook", "backward", "grad",
    "detach_", "share_memory_", "record_stream", "is_inference", "is_pinned", "is_shared", "get_device", "__get__",
    "__set__",
}  # fmt: skip


@contextlib.contextmanager
def _current_frame(what: str) -> Iterator[Frame]:
    """Whatever fails in here breaks the graph. The eager op then gives the right result, or the right error."""
    trace = Trace()
    try:
        if trace.is_in_subgraph:
            raise Untraceable("it is inside a checkpoint, an autograd.Function or the like")
        if "frame" not in trace.notes:
            trace.notes["frame"] = Frame(trace, BatchVariable)
            trace.before_backend(functools.partial(_finish, trace.notes))
        yield trace.notes["frame"]
    except Exception as error:
        if dynamo.is_the_compilers_own(error):
            raise
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        dynamo.break_graph(f"{what} on a ragged batch runs eagerly, because {reason}")


def _finish(notes: dict[str, Any], module: Any, compile_graph: Callable[[], Any]) -> Any:
    try:
        return finish(notes.pop("frame"), module, compile_graph)
    except Untraceable as error:
        dynamo.skip_frame(f"a function that handles a ragged batch runs eagerly, because {error}")


def _call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variable:
    """On nodes and constants."""
    with _current_frame(name_of(op)) as frame:
        if getattr(op, "__name__", "") in _NOT_REHEARSED or not _is_an_op(op):
            raise Untraceable("it does more than compute a result")
        return frame.call(op, args, kwargs)


def _is_an_op(op: Any) -> bool:
    """Not code that the user has allowed into the graph, nor an op that calls a graph."""
    module = getattr(op, "__module__", None) or "torch"
    is_known = module.split(".")[0] in ("torch", "_operator", "builtins", "gapless")
    return is_known and "higher_order" not in module


def _call_on_variables(op: Any, args: Any, kwargs: dict[str, Variable]) -> Variable:
    with _current_frame(name_of(op)):
        if any(dynamo.is_foreign_subclass(x, BatchVariable) for x in (*args, *kwargs.values())):
            raise Untraceable("another operand has a __torch_function__ of its own")
        operands = tuple(map(node_of, args)), {name: node_of(x) for name, x in kwargs.items()}
    return _call(op, *operands)


class BatchVariable(dynamo.SubclassVariable):
    """Describes a placeholder: a ragged batch, or another of the tensor subclasses that the rules give."""

    def call_torch_function(self, tx: Any, fn: Variable, types: Any, args: Any, kwargs: Any) -> Variable:
        return _call_on_variables(fn.as_python_constant(), args, kwargs)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Variable:
        method = getattr(self.class_type, name, None)
        if not callable(method):
            dynamo.break_graph(f"a ragged batch has no method {name}")
        if method is getattr(torch.Tensor, name, None):
            return super().call_method(tx, name, args, kwargs)  # torch function modes come first
        return _call_on_variables(method, [self, *args], kwargs)

    def var_getattr(self, tx: Any, name: str) -> Variable:
        if name in _OF_THE_VALUES:
            return Trace().constant(getattr(example_of(node_of(self).args[0]), name))
        if name in _COMPUTED:
            return _call(getattr, (node_of(self), name), {})
        if name == "__class__":
            return self.class_type_var(tx)
        if name == "__torch_function__":
            return dynamo.FunctionVariable(_on_each_token)
        if callable(getattr(self.class_type, name, None)):
            return dynamo.bound_method(self, name)
        dynamo.break_graph(f"the attribute {name} of a ragged batch is read eagerly")

    tp_getattro_impl = var_getattr  # its name from torch 2.14

    def call_obj_hasattr(self, tx: Any, name: str) -> Variable:
        return Trace().constant(hasattr(self.class_type, name) or self.var_getattr(tx, name))


def _handle(stock: Variable, function: Variable, relevant: Variable, /, *args: Any, **kwargs: Any) -> Variable:
    """Stands for `handle_torch_function`, by which torch's Python functions hand a call to a subclass."""
    if any(isinstance(x.realize(), BatchVariable) for x in getattr(relevant, "items", ())):
        return _call_on_variables(function.as_python_constant(), args, kwargs)
    return stock.call_function(Trace().translator, [function, relevant, *args], kwargs)


def _on_each_token(function: Variable, types: Variable, args: Variable, kwargs: Variable) -> Variable:
    """For an operator that `kernels` tags. Not all its arguments are tensors, so Dynamo traces it on the values."""
    x, *others = args.items
    with _current_frame("an operator") as frame:
        sample, is_tagged = frame.sample_of(node_of(x)), function.as_python_constant() in PER_TOKEN
        has_features = type(sample) is RaggedTensor and sample._form.static_tail
        if not (is_tagged and has_features) or any(isinstance(other, BatchVariable) for other in others):
            raise Untraceable("it doesn't map each token's features")
        values = frame.call(RaggedTensor.values, (node_of(x),), {})
    result = function.call_function(frame.trace.translator, [values, *others], {})
    with _current_frame("an operator") as frame:
        return frame.ragged(node_of(result), frame.batch_of(node_of(x)), sample._form.dims)


def _input(x: Any, source: Any) -> Variable:
    if type(x) is not RaggedTensor:
        dynamo.skip_frame("a function runs eagerly on a ragged size, and on a dense tensor that is tied to a batch")
    trace = Trace()
    if trace.module_name.startswith(_NEED_VALUES):
        dynamo.skip_frame("transformers builds the masks for a ragged batch eagerly")
    trace.require_equal(source, "_structure")
    if x._link is not None or x._form.layout.axes > 1 or not x._form.layout.batch:
        dynamo.skip_frame("a function runs eagerly on a batch with no items or several ragged dims, and on a slice")
    with _current_frame("reading an input") as frame, dynamo.with_own_symbols():
        values = node_of(trace.input(source, x, "_packed", is_temporary=True))
        offsets = node_of(trace.input(source, x, "_form.layout.offsets"))
        return frame.ragged(values, frame.batch_for(values, offsets), x._form.dims, x._strides)


def _from_packed(stock: Variable, given_values: Variable, given_offsets: Variable) -> Variable:
    with _current_frame("from_packed") as frame, dynamo.with_own_symbols():
        values, offsets = node_of(given_values), node_of(given_offsets)
        if not all(isinstance(x, Node) and x not in frame.variables for x in (values, offsets)):
            raise Untraceable("it needs a dense tensor of values, and one of offsets")
        if not example_of(values).dim() or example_of(offsets).dim() != 1:
            raise Untraceable("its values or offsets have the wrong number of dims")
        dims = (BATCH, 0, *[STATIC] * (example_of(values).dim() - 1))
        return frame.ragged(values, frame.batch_for(values, offsets), dims)


def _is_ours(node: Node) -> bool:
    """Whether it has a placeholder or a ragged size among its operands, and is more than arithmetic on numbers."""
    frame, operands = Trace().notes.get("frame"), node.all_input_nodes
    if frame is None:
        return False
    if all(isinstance(example_of(x), NUMBERS) for x in operands) and not _makes_a_tensor(node):
        return False
    return any(x in frame.variables or frame.operands.has_a_length(example_of(x)) for x in operands)


def _makes_a_tensor(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    is_python = node.op == "call_method" or getattr(node.target, "__module__", "") in ("_operator", "math", "builtins")
    return not is_python and not name.lstrip("_").startswith(("sym_", "check", "assert"))


def _has_a_length(number: Any) -> bool:
    frame = Trace().notes.get("frame")
    return frame is not None and frame.operands.has_a_length(number)


def _refuse_in_subgraph(example: Any) -> None:
    frame = Trace().notes.get("frame")
    if frame and (frame.operands.has_a_length(example) or any(example is example_of(x) for x in frame.variables)):
        dynamo.break_graph("a checkpoint, an autograd.Function or the like runs eagerly on a ragged batch")


def install() -> None:
    dynamo.intercept_inputs(
        OURS | numbers.NUMBERS, _input, {from_packed_eagerly: _from_packed, handle_torch_function: _handle}
    )
    dynamo.intercept_nodes(_is_ours, _call)
    dynamo.intercept_branches(_has_a_length)
    dynamo.intercept_subgraph_inputs(_refuse_in_subgraph)
