"""Every private API of `torch.compile`'s tracer, Dynamo, that gapless uses. Importing this imports the compiler.

Dynamo runs a function's bytecode on *variables*, which describe values, and adds each op on tensors to an FX graph.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import AttrSource, NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode

Variable: TypeAlias = Any
SubclassVariable: Any = TensorWithTFOverrideVariable
# A variable for a function that runs at trace time, on variables.
FunctionVariable: Any = variables.LambdaVariable
# Inside this context, ops such as `linear` reach a dispatch mode whole.
below_autograd = torch._C._AutoDispatchBelowAutograd
# The value that a symbolic number has in the call that is being traced. Later calls must have the same.
fixed = symbolic_shapes.guard_scalar
_wrap_node = builder.wrap_fx_proxy_cls


def bound_method(owner: Variable, name: str) -> Variable:
    """A call of it goes to the owner's `call_method`."""
    return variables.GetAttrVariable(owner, name)


def break_graph(reason: str) -> NoReturn:
    """Ends the graph before the running op, which then runs eagerly."""
    exc.unimplemented(gb_type="Op on a ragged batch", context="", explanation=reason, hints=[])


def skip_frame(reason: str) -> NoReturn:
    """The function runs eagerly. Those that it calls are compiled by themselves."""
    raise exc.SkipFrame(reason)


def is_the_compilers_own(error: Exception) -> bool:
    """Whether Dynamo raised it to steer the trace, and so must get it."""
    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame)


def with_own_symbols() -> Any:
    """An input that is first read in here shares no symbol with another size that happens to be equal."""
    return symbolic_shapes.config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def outside_compiler() -> Iterator[None]:
    """Code in here runs as it does eagerly, although the compiler has called it."""
    compiler: Any = torch.compiler
    was_compiling, compiler._is_compiling_flag = compiler._is_compiling_flag, False
    try:
        with torch._guards.compile_context(None), torch._guards.tracing(None):
            yield
    finally:
        compiler._is_compiling_flag = was_compiling


def is_cast_by_autocast(op: Any, device: torch.device) -> bool:
    if not (torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.type.upper()}")


def fake_tensors() -> Any:
    """Inside this context, new tensors have no data."""
    return FakeTensorMode()


def new_unknown_size(fake: Any) -> Any:
    """For an operator's result whose size depends on the values of `fake`."""
    size = fake.fake_mode.shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def example_of(node: Node) -> Any:
    """A tensor with no data, or a symbolic number."""
    return node.meta.get("example_value")


def node_of(variable: Variable) -> Any:
    """The same containers around nodes and constants."""
    return torch.fx.node.map_aggregate(variable.as_proxy(), lambda x: x.node if isinstance(x, torch.fx.Proxy) else x)


def symbols_in(example: Any) -> set[Any]:
    is_symbolic = isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return set(symbolic_shapes.free_symbols(example)) if is_symbolic else set()


def hint_of(size: Any) -> int | None:
    """Its value in the call that is being traced, with no demand on later calls. None if it depends on values."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_foreign_subclass(variable: Variable, ours: type) -> bool:
    """Whether it holds a tensor with a `__torch_function__` of its own."""
    found: list[Variable] = []
    variables.VariableTracker.visit(found.append, variable.realize())
    return any(isinstance(x, TensorWithTFOverrideVariable) and not isinstance(x, ours) for x in found)


class Trace:
    """The graph that Dynamo is building, and the means to add to it."""

    def __init__(self) -> None:
        self._output: Any = InstructionTranslator.current_tx().output

    @property
    def translator(self) -> Any:
        return self._output.current_tx

    @property
    def notes(self) -> dict[str, Any]:
        """A dict that lives as long as this trace."""
        return vars(self._output).setdefault("gapless_notes", {})

    @property
    def module_name(self) -> str:
        """Of the function that is being compiled."""
        return str(self._output.root_tx.f_globals.get("__name__"))

    @property
    def is_in_subgraph(self) -> bool:
        """As in the body of a checkpoint or of an `autograd.Function`."""
        return self._output.current_tracer.parent is not None

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Variable:
        """Adds a call on nodes and constants."""
        return _wrap_node(variables.TensorVariable, self.translator, self._add(op, args, kwargs))

    def _add(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.fx.Proxy:
        tracer = self._output.current_tracer
        return tracer.create_proxy("call_function", op, *torch.fx.node.map_arg((args, kwargs), tracer.proxy))

    def constant(self, value: Any) -> Variable:
        return variables.VariableTracker.build(self.translator, value)

    def sequence(self, kind: type, items: list[Variable]) -> Variable:
        if kind is torch.Size:
            return SizeVariable(items)
        if kind in (tuple, list):
            return (variables.TupleVariable if kind is tuple else variables.ListVariable)(items)
        break_graph(f"its result is a {kind.__name__}")

    def number(self, value: Any, op: Any, *args: Any) -> Variable:
        """Adds a call that gives this size. It stays a node even if it is a plain int."""
        if isinstance(value, int):
            value = torch.SymInt(SymNode(sympy.Integer(value), self._output.shape_env, int, value))
        proxy = self._add(op, args, {})
        proxy.node.meta["example_value"] = value
        return variables.SymNodeVariable(proxy, value)

    def subclass(self, variable_type: Any, kind: type, shape: Sequence[Any], op: Any, like: Node) -> Variable:
        """Adds `op(like)`, which gives a tensor of this kind and shape. Its real result must have `as_subclass`."""
        with self._output.fake_mode, torch.no_grad():
            example = example_of(like).new_empty(shape)
        proxy = self._add(op, (like,), {})
        proxy.node.meta["example_value"] = example
        traits = variables.TensorVariable.specialize(example) | {"requires_grad": example_of(like).requires_grad}
        made = variable_type(proxy, **traits | {"class_type": kind})
        made.install_global(self.translator)
        return made

    def require_equal(self, source: Any, name: str) -> None:
        """Later calls must give an input whose attribute of this name equals this one's."""
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH))

    def input(self, source: Any, holder: Any, path: str, is_temporary: bool = False) -> Variable:
        """Makes an attribute of an input one of the graph's. A temporary one is a new tensor each time it is read."""
        for name in path.split("."):
            source, holder = AttrSource(source, name), getattr(holder, name)
        if is_temporary:  # Dynamo knows that only of NumPy's arrays. Any other it would tell apart by their addresses
            source = NumpyTensorSource(source)
            vars(source)["reconstruct"] = source.base.reconstruct
        return builder.VariableBuilder(self.translator, source)(holder)

    def unknown_size(self) -> Any:
        """A size that no node gives. Python code can't branch on it."""
        with self._output.shape_env.ignore_fresh_unbacked_symbols():
            size = self._output.shape_env.create_unbacked_symint()
        symbolic_shapes._constrain_range_for_size(size)
        return size

    def assume(self, condition: Any) -> None:
        symbolic_shapes.expect_true(condition)

    def bounds_of(self, size: Any) -> tuple[int, int] | None:
        """The least and the most that an unknown size is assumed to be. None if anything else is assumed of it."""
        shapes, symbol = self._output.shape_env, size.node._expr
        assumed = [each.expr for several in shapes.deferred_runtime_asserts.values() for each in several]
        for condition in assumed:
            is_bound = isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)
            is_linear = is_bound and sympy.diff(condition.lhs - condition.rhs, symbol).is_Integer
            if symbol in condition.free_symbols and not (is_linear and condition.free_symbols == {symbol}):
                return None
        bounds = shapes.var_to_range[symbol]
        return None if size.node.expr != symbol else (int(bounds.lower), int(min(bounds.upper, 2**62)))

    def before_backend(self, finish: Callable[[Any, Callable[[], Any]], Any]) -> None:
        """`finish(graph module, compile)` may change the graph before it compiles it, and gives what will run."""
        backend = self._output.compiler_fn

        def compile_graph(module: Any, inputs: Any) -> Any:
            return finish(module, lambda: backend(module, inputs))

        self._output.compiler_fn = compile_graph


def intercept_inputs(kinds: Collection[type], wrap: Callable[[Any, Any], Variable], functions: dict[Any, Any]) -> None:
    """Has `wrap(value, source)` describe each input of these kinds.

    A call of one of the `functions` goes to `replacement(variable of the function, *args, **kwargs)`.
    """
    original = builder.VariableBuilder._wrap

    def described(self: Any, value: Any) -> Variable:
        if type(value) in kinds:
            self.install_guards(GuardBuilder.TYPE_MATCH)
            variable = wrap(value, self.source)
            variable.source = self.source
            return self.tx.output.side_effects.track_object_existing(value, variable)
        for function, replacement in functions.items():
            if value is function:
                return FunctionVariable(functools.partial(replacement, original(self, value)))
        return original(self, value)

    builder.VariableBuilder._wrap = described  # type: ignore[method-assign]


def intercept_nodes(is_wanted: Callable[[Node], bool], call: Callable[..., Variable]) -> None:
    """Has `call(op, args, kwargs)` replace each new node that is wanted.

    Dynamo doesn't call `__torch_function__` for a tensor in a tuple, or for a size.
    """

    def wrap(target_cls: type, tx: Any, proxy: Any, *args: Any, **kwargs: Any) -> Variable:
        node = proxy.node
        if "gapless_notes" not in vars(tx.output) or not is_wanted(node):
            return _wrap_node(target_cls, tx, proxy, *args, **kwargs)
        op = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        operands = torch.fx.node.map_aggregate((node.args, node.kwargs), lambda x: x)
        tx.output.remove_node(node)
        return call(op, *operands)

    builder.wrap_fx_proxy_cls = functools.wraps(_wrap_node)(wrap)


def intercept_branches(is_wanted: Callable[[Any], bool]) -> None:
    """Where Python branches on a symbolic condition that is wanted and one way only raises, assumes the other.

    Dynamo does that itself only for an `assert` whose message is a constant.
    """
    original = variables.SymNodeVariable.evaluate_expr

    def evaluate(self: Any, *args: Any) -> Any:
        tx = Trace().translator
        condition, jump = self.sym_num, tx.current_instruction
        if isinstance(condition, torch.SymBool) and jump.opname.startswith("POP_JUMP") and is_wanted(condition):
            jumps_if = jump.opname.endswith("IF_TRUE")
            for answer, other_way in ((jumps_if, tx.instruction_pointer), (not jumps_if, tx.indexof[jump.target])):
                if _only_raises(tx, other_way):
                    symbolic_shapes.expect_true(condition if answer else torch.sym_not(condition))
                    break
        return original(self, *args)

    variables.SymNodeVariable.evaluate_expr = evaluate  # type: ignore[method-assign, assignment]


def _only_raises(tx: Any, start: int) -> bool:
    """Whether every path from this instruction ends in a `raise`."""
    for instruction in tx.instructions[start:]:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opname.startswith(("RETURN", "YIELD")) or "BACKWARD" in instruction.opname:
            return False
        if instruction.target is not None:
            if not _only_raises(tx, tx.indexof[instruction.target]):
                return False
            if instruction.opname == "JUMP_FORWARD":
                return True
    return False


def intercept_subgraph_inputs(check: Callable[[Any], None]) -> None:
    """Has `check(example)` see each value that enters the body of a checkpoint or the like."""
    original = SubgraphTracer.create_graph_input

    def create(self: Any, name: str, kind: Any, example_value: Any, *args: Any, **kwargs: Any) -> Any:
        if self.parent is not None and "gapless_notes" in vars(self.output_graph):
            check(example_value)
        return original(self, name, kind, example_value, *args, **kwargs)

    SubgraphTracer.create_graph_input = create  # type: ignore[method-assign, assignment]
