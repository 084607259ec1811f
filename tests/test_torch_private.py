"""Each private API that gapless leans on still does what it is used for."""

import copy
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

import gapless as gl
from gapless import torch_private
from gapless.jit import threads
from gapless.padded import PaddedTensor
from tests.oracle import run_python


def test_a_ragged_tensor_can_be_seen_as_its_values():
    x = gl.pack([torch.zeros(2, 3), torch.zeros(1, 3)])
    with torch_private.as_plain_tensors():
        assert x.shape == (3, 3) and type(x + 1) is torch.Tensor


def test_tensors_have_the_private_names_that_rules_are_registered_for():
    names = *torch_private.TENSOR_ATTRIBUTES.split(), *torch_private.TENSOR_QUESTIONS.split()
    assert {*names, *torch_private.SHARED_TENSORS} <= set(dir(torch.Tensor))


def test_transforms_and_modes_are_noticed():
    seen = [torch_private.is_transformed(), torch_private.is_observed()]
    torch.func.vmap(lambda x: seen.append(torch_private.is_transformed()) or x)(torch.zeros(1))
    with forward_ad.dual_level():
        seen.append(torch_private.is_transformed())
    with FlopCounterMode(display=False):
        seen.append(torch_private.is_observed())
    assert seen == [False, False, True, True, True]


def test_a_backward_pass_is_noticed():
    x, seen = torch.zeros((), requires_grad=True), [torch_private.is_backward_formula(torch.ops.aten.mul.Tensor)]
    x.register_hook(lambda _: seen.append(torch_private.is_backward_formula(torch.ops.aten.mul.Tensor)))
    x.backward()
    assert seen == [False, True]


def test_argument_names_come_from_the_schemas():
    assert {"self": None, "chunks": None, "dim": 0} in torch_private.signatures("chunk")
    assert not torch_private.signatures("no such op")


def test_torchs_openmp_runtime_is_found_where_it_has_one():
    assert "OpenMP" in threads.runtime_name() or not torch.backends.openmp.is_available()


def test_inference_is_plain_only_when_nothing_watches():
    x, trained = torch.zeros(1), torch.zeros(1, requires_grad=True)
    assert torch_private.is_plain_inference(x, None) and not torch_private.is_plain_inference(x, trained)
    with torch.autocast("cpu"):
        assert not torch_private.is_plain_inference(x)


def test_in_place_changes_are_seen():
    x, y = torch.zeros(1), torch.ones(1)
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor, (x, y), {}) == [x]
    assert torch_private.version_of(x) < torch_private.version_of(x.add_(y))


def test_torchs_pruning_is_found_and_forgotten():
    layer = prune.l1_unstructured(torch.nn.Linear(4, 2), "weight", 0.5)
    assert torch_private.pruning_mask(layer, "weight").sum() == 4
    torch_private.forget_pruning(layer, "weight")
    assert list(torch_private.own_parameters(layer)) == list(layer.state_dict()) == ["weight", "bias"]
    assert torch_private.parameter_of(layer, "weight") is layer.weight


def test_a_tensor_can_become_another():
    x, weight = torch.zeros(2).as_subclass(type("Odd", (torch.Tensor,), {})), torch.ones(3, requires_grad=True)
    torch_private.become(x, weight * 2)
    assert type(x) is torch.Tensor and torch.autograd.grad(x.sum(), weight)[0].tolist() == [2, 2, 2]
    assert torch_private.storage_id(x[1:]) == torch_private.storage_id(x) != torch_private.storage_id(weight)


def test_hooks_and_overrides_are_noticed():
    layer = torch.nn.ReLU()
    assert not torch_private.has_hooks(layer) and not torch_private.overrides_ops(torch.nn.Parameter(torch.zeros(1)))
    layer.register_forward_pre_hook(print)
    assert torch_private.has_hooks(layer) and torch_private.overrides_ops(gl.pack([torch.zeros(1)]))


def test_each_backward_pass_has_its_own_id():
    x, ids = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: ids.append(torch_private.backward_pass_id()))
    for _ in range(2):
        (2 * x).backward()
    assert len({*ids, torch_private.backward_pass_id()}) == 3


def test_a_load_hook_can_be_removed_from_a_copy():
    def hook(module, keys):
        calls.append(module)

    layer, calls = torch.nn.Linear(1, 1), []
    layer.register_load_state_dict_post_hook(hook)
    twin = copy.deepcopy(layer)
    torch_private.forget_load_hook(twin, hook)
    for each in (layer, twin):
        each.load_state_dict(layer.state_dict())
    assert calls == [layer]


class Calls(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


class AtenCalls(torch_private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.multiplications = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, overloads = op(*args, **kwargs or {}), torch_private.overloads_of(op)
        self.multiplications[overloads] = torch_private.counted_multiplications(overloads, args, kwargs or {}, result)
        return result


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_own_code_calls_the_private_ops_that_have_rules():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x = torch.zeros(1, 2, 4)
    with Calls() as calls, torch.no_grad(), forward_ad.dual_level():
        encoder(x, src_key_padding_mask=torch.tensor([[False, True]]))
        torch.nn.utils.rnn.pack_padded_sequence(x, [2], batch_first=True)
        forward_ad.unpack_dual(forward_ad.make_dual(x, x))
        with torch_private.without_torch_function():
            x.cos()
    names = ("mask_is_left_aligned", "pack_padded_sequence", "make_dual", "unpack_dual")
    assert {getattr(torch_private, name) for name in names} <= set(calls.ops) and torch.Tensor.cos not in calls.ops


def test_products_are_seen_and_counted():
    x = torch.zeros(1, 1, 2, 3)
    with torch.no_grad(), AtenCalls() as calls:
        x[0, 0] @ torch.zeros(3, 5), F.scaled_dot_product_attention(x, x, x), torch.nn.LSTM(3, 3)(x[0])
    assert calls.multiplications[torch.ops.aten.mm] == 30 and torch_private.CPU_ATTENTION in calls.multiplications
    assert torch_private.CPU_LSTM in calls.multiplications or not torch.backends.mkldnn.is_available()


def test_views_and_composite_ops_are_told_apart():
    aten, x = torch.ops.aten, torch.zeros(2, 3)
    assert torch_private.is_view_op(aten.t.default) and not torch_private.is_view_op(aten.clone.default)
    assert torch_private.decomposed(aten.t.default, (x,), {}) is NotImplemented
    assert torch_private.decomposed(aten.to.dtype, (x, torch.float64), {}).dtype == torch.float64


def test_a_convolution_pads_by_its_border():
    conv = torch.nn.Conv2d(1, 1, 1, padding=(1, 2), padding_mode="replicate")
    assert list(torch_private.border_of(conv)) == [2, 2, 1, 1]
    torch_private.copy_border(torch.nn.Conv2d(1, 1, 1, padding=(0, 1)), conv)
    assert conv(torch.zeros(1, 3, 3)).shape == (1, 3, 5)


def test_torch_calls_a_modules_private_methods():
    class Probe(torch.nn.Module):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "kept"] = keep_vars

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
            missing.append((prefix, torch_private.is_assigning(metadata)))

        def __prepare_scriptable__(self):
            raise LookupError

    model = torch.nn.Sequential(Probe())
    assert model.state_dict(keep_vars=True) == {"0.kept": True}
    for assign in (False, True):
        assert model.load_state_dict({}, strict=False, assign=assign).missing_keys == [("0.", assign)]
    with pytest.raises(LookupError):
        torch.jit.script(model)


def test_a_node_learns_which_gradients_are_wanted():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x * y

        @staticmethod
        def backward(ctx, grad):
            seen.append(torch_private.needed_gradients(ctx, 2))
            return grad, grad

    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    torch.autograd.grad(Product.apply(x, y), x)
    Product.apply(x, y).backward()
    assert seen == [[True, False], [True, True]]


def test_a_tensor_with_no_memory_counts_as_a_parameter():
    kind = type("Hollow", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: NotImplemented)})
    x = torch_private.without_storage(kind, torch.empty(2, 3, device="meta").T, torch.device("cpu"))
    assert isinstance(x, torch.nn.Parameter) and (x.shape, x.stride(), x.is_cpu) == ((3, 2), (1, 3), True)


def test_a_function_can_ignore_overrides():
    x, run = torch.zeros(1, 1), torch_private.ignoring_overrides(F.multi_head_attention_forward)
    with Calls() as calls:
        run(x, x, x, 1, 1, torch.zeros(3, 1), None, None, None, False, 0.0, x, None)
    assert F.linear in calls.ops and F.multi_head_attention_forward not in calls.ops


def test_the_default_collation_reads_its_table(monkeypatch):
    monkeypatch.setitem(torch_private.default_collate_fn_map, complex, lambda batch, collate_fn_map: sum(batch))
    assert default_collate([1j, 2j]) == 3j


def test_a_tensor_that_escapes_a_transform_is_noticed():
    x, escaped = torch.zeros(1), []
    torch.func.vmap(lambda x: escaped.append(x) or x)(x)
    assert torch_private.is_transform_wrapper(escaped[0]) and not torch_private.is_transform_wrapper(x)


def test_each_new_hook_is_counted():
    before = torch_private.hooks_ever_added()
    torch.nn.Identity().register_forward_hook(print)
    assert torch_private.hooks_ever_added() > before


def test_two_tensors_can_trade_places():
    plain, empty = torch.ones(2), torch_private.with_no_memory(PaddedTensor, torch.Size([3]), torch.ones(1).double())
    plain.note = "kept"
    torch_private.swap_contents(plain, empty)
    assert type(plain) is PaddedTensor and empty.tolist() == [1, 1] and empty.note == "kept"
    assert (plain.dim(), plain.numel(), plain.element_size()) == (1, 3, 8)


def test_the_users_of_memory_are_counted():
    x = torch.zeros(3)
    alone, view = torch_private.memory_users(x), x[1:]
    assert (alone, torch_private.memory_users(view)) == (1, 2)


def test_a_write_can_go_uncounted():
    x = torch.zeros(3)
    with torch_private.keeping_version(x):
        x.add_(1)
    assert torch_private.version_of(x) == 0


def test_a_backward_pass_says_whether_another_may_nest():
    x, seen = torch.zeros((), requires_grad=True), []
    for run in (torch.Tensor.backward, lambda y: torch.autograd.grad(y, x)):
        (y := x * 2).register_hook(lambda _: seen.append(torch_private.can_nest_backward()))
        run(y)
    assert seen == [True, False]


def test_overrides_can_be_turned_on_again_and_a_mode_set_aside():
    with torch_private.as_plain_tensors(), torch_private.with_torch_function():
        assert gl.pack([torch.zeros(2), torch.zeros(1)]).shape[0] == 2
    with torch.device("meta"):
        kind = type(torch.overrides._get_current_function_mode())
        assert torch_private.outside_mode(kind, torch.zeros, 1).is_cpu
        assert torch_private.outside_mode(int, torch.zeros, 1).is_meta


def test_a_modules_hooks_and_tables_are_found():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    module.register_forward_hook(print), module.register_full_backward_pre_hook(repr)
    with torch.nn.modules.module.register_module_forward_pre_hook(id):
        assert torch_private.global_hooks() == [id]
    assert torch_private.hooks_of(module) == [print, repr]
    torch_private.keep_only_hooks(module, lambda hook: hook is repr)
    assert torch_private.hooks_of(module) == [repr]
    assert "running_mean" in torch_private.tables_of(module[0])[1] and "0" in torch_private.tables_of(module)[2]


def test_data_parallel_asks_each_module_for_its_replica():
    assert f"module.{torch_private.REPLICATE}()" in inspect.getsource(torch.nn.parallel.replicate)


class Noting(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, torch_private.has_mode(Noting)))
        return op(*args, **(kwargs or {}))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_it_is_known_whether_subclasses_see_calls():
    assert torch_private.sees_subclasses()
    for context in (torch_private.as_plain_tensors, torch_private.without_torch_function):
        with context():
            assert not torch_private.sees_subclasses()


def test_an_op_can_be_hidden_from_a_dispatch_mode():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        with torch_private.unobserved():
            x @ x
        assert counter.get_total_flops() == 0
        x @ x
        assert counter.get_total_flops() == 16


def test_a_mode_is_on_except_during_its_own_call():
    with Noting() as mode:
        assert torch_private.has_mode(Noting) and not torch_private.has_mode(int)
        torch.ones(1)
    assert mode.seen == [(torch.ones, False)] and not torch_private.has_mode(Noting)


@torch_private.only_modes([])
def test_an_outermost_mode_outlasts_the_blocks_that_it_was_added_in():
    added = Noting()
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode():
        torch_private.add_outermost_mode(added)
    assert torch_private.function_modes() == [added]
    with torch.overrides.BaseTorchFunctionMode() as other:
        torch_private.remove_modes(Noting)
        assert torch_private.function_modes() == [other]


@torch_private.only_modes([])
def test_an_outermost_mode_outlasts_the_default_device():
    added = Noting()
    torch.set_default_device("meta")
    torch_private.add_outermost_mode(added)
    torch.set_default_device(None)
    assert torch_private.function_modes() == [added]


def test_a_function_is_intercepted_under_any_name(monkeypatch):
    gl.pack([torch.ones(1)])  # from torch 2.14, the first batch gives `apply` its hook
    double, x, seen = Doubled.apply, torch.ones(1, requires_grad=True), []
    context = torch.autograd.function.FunctionCtx
    monkeypatch.setattr(*torch_private.APPLY_FUNCTION, None)  # so that both are put back
    monkeypatch.setattr(context, "save_for_backward", context.save_for_backward)

    def on_apply(original, cls, args, kwargs):
        seen.append(cls)
        return original(*args, **kwargs)

    torch_private.intercept_functions(on_apply, lambda ctx, tensors: seen.extend(tensors))
    y = double(x)
    assert seen[0] is Doubled and seen[1] is x and y.grad_fn.saved_tensors[0] is x
    assert torch_private.function_of(y.grad_fn) is Doubled


def test_a_scripted_function_is_intercepted(monkeypatch):
    double = torch.jit.CompilationUnit("def double(x):\n    return x * 2\n").double
    monkeypatch.setattr(torch.jit.ScriptFunction, "__call__", vars(torch.jit.ScriptFunction)["__call__"])
    torch_private.intercept_scripts(lambda call, function, args, kwargs: call(function, *args, **kwargs) + 1)
    assert double(torch.ones(())) == 3 and double(x=torch.zeros(())) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_copying_is_intercepted_and_still_known_to_devices_and_scripts(monkeypatch):
    names = "tensor", "as_tensor", "asarray"
    for name in names:
        monkeypatch.setattr(torch, name, getattr(torch, name))
    monkeypatch.setattr(torch.jit._builtins, "_builtin_table", dict(torch.jit._builtins._get_builtin_table()))
    torch_private.intercept_copying((str,), lambda name, x: f"{name} of {x}")
    assert [getattr(torch, name)("x") for name in names] == [f"{name} of x" for name in names]
    with torch.device("meta"):
        assert torch.tensor([1]).is_meta

    def three():
        return torch.tensor(3)

    assert torch.jit.script(three)() == 3


def test_a_backward_pass_says_whether_it_keeps_the_graph():
    y, seen = torch.zeros((), requires_grad=True) * 2, []
    y.register_hook(lambda _: seen.append(torch_private.keeps_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


@torch_private.only_modes([])
def test_the_modes_and_transforms_can_be_replaced_for_a_while():
    inner, seen = Noting(), []

    def run(x):
        with torch_private.without_torch_function(), torch_private.only_modes([inner]):
            seen.append((torch_private.function_modes(), torch_private.is_in_transform()))
            torch.ones(1)
        seen.append((torch_private.function_modes(), torch_private.is_in_transform()))
        return x

    with torch.overrides.BaseTorchFunctionMode() as outer:
        torch.func.vmap(run)(torch.zeros(1))
    assert seen == [([inner], False), ([outer], True)] and inner.seen == [(torch.ones, False)]


def test_a_secret_call_is_seen_by_no_mode_and_no_hook():
    x, saved = torch.ones(2, 2, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with hooks, FlopCounterMode(display=False) as counter, Noting() as mode:
        with torch_private.in_secret():
            x @ x
        assert not (saved or mode.seen or counter.get_total_flops())
        x @ x
        assert saved and mode.seen and counter.get_total_flops()


def test_a_tensors_hooks_can_be_replaced():
    x = torch.zeros((), requires_grad=True)
    assert not torch_private.tensor_hooks(x)
    key = x.register_hook(torch.neg).id
    torch_private.tensor_hooks(x)[key] = lambda grad: grad * 5
    assert torch.autograd.grad(x * 1, x)[0] == 5


def test_a_functions_backward_pass_can_be_skipped():
    x, answers = torch.ones((), requires_grad=True), [False, True]
    y = Doubled.apply(x)
    torch_private.skip_backward_if(y.grad_fn, answers.pop)
    assert [torch.autograd.grad(y, x, retain_graph=True, allow_unused=True)[0] for _ in range(2)] == [None, 2]


def test_a_subclass_sees_ops_that_skip_torch_function():
    class Trap(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            raise LookupError

    with pytest.raises(LookupError):
        torch.Tensor(torch_private.as_subclass(Trap, torch.ones(1)))


@pytest.mark.parametrize(
    ("place", "call"),
    [
        (torch_private.START_CHECKPOINT, lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
        (torch_private.ENTER_GRAD, torch.func.grad(torch.sum)),
        (torch_private.ENTER_VMAP, torch.func.vmap(torch.sin)),
        (torch_private.SET_DEFAULT_DTYPE, lambda x: torch.set_default_dtype(x.dtype)),
    ],
)
def test_torch_looks_these_functions_up_for_each_call(place, call, monkeypatch):
    gl.pack([torch.ones(1)])  # the first batch wraps some of them for good
    monkeypatch.setattr(*place, lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(torch.ones(1))


@pytest.mark.slow
def test_the_compiler_can_be_declined(monkeypatch):
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert compiled(torch.zeros(())) == 1
    monkeypatch.setattr(*torch_private.compiler_choice(), lambda callback: None)
    assert compiled(torch.zeros(())) == 0


def test_symbolic_tensors_tell_what_the_code_assumed_and_hide_their_memory():
    symbolic = torch_private.SymbolicTensors()
    with torch.inference_mode(), symbolic.mode:
        x = torch.empty(symbolic.new_size(5), 3)
        half = symbolic.call(torch.ops.aten.slice.Tensor, (x, 0, 0, None, 2), {}).size(0)
        assert x.size(0) < 9
        with pytest.raises(RuntimeError):
            x.data_ptr()
    assert [symbolic.assumptions()([size]) for size in (1, 4, 8, 9)] == [False, True, True, False]
    name = torch_private.expression_of(x.size(0)).name
    assert eval(torch_private.python_source(torch_private.expression_of(half)), {name: 7}) == 4


def test_a_module_converts_its_parameters_through_one_method():
    module, calls = torch.nn.Linear(2, 2), []
    vars(module)[torch_private.CONVERT_MODULE] = calls.append
    module.half(), module.to("meta")
    assert len(calls) == 2 and module.weight.dtype == torch.float32


@pytest.mark.slow
def test_a_torch_without_its_private_names_loses_features_and_not_the_import():
    source = inspect.getsource(torch_private)
    names = re.findall(r'private\("(torch[\w.:]+)"\)', source) + re.findall(r"(?<![\w.])_C\.\w+", source)
    names += ["torch._C._dynamo.eval_frame._FrameAction", "torch.utils._python_dispatch.TorchDispatchMode"]
    places = {re.sub("^_C", "torch._C", name).replace(":", ".") for name in names if not re.search("ops|Tensor", name)}
    code = f"""
import pkgutil, sys, torch, torch.utils.checkpoint, torch.utils.data
gone = [(pkgutil.resolve_name(owner), name) for owner, _, name in (x.rpartition(".") for x in {places})]
kept = [(owner, name, getattr(owner, name)) for owner, name in gone]
for owner, name in gone:
    delattr(owner, name)
import gapless as gl
for owner, name, value in kept:
    setattr(owner, name, value)
print(gl.equivariant.Irreps("2x1o").dim)
x = [torch.ones(2)]
for call in (lambda: gl.pack(x) + 1, lambda: gl.map(torch.sin, x), gl.ragged.compiler.load_support):
    try:
        call()
    except RuntimeError as error:
        print(error)
"""
    first, *errors = run_python(code).splitlines()
    assert len(places) > 35 and first == "6" and len(errors) == 3
    assert all(f"with torch {torch.__version__}" in error and "Upgrade gapless" in error for error in errors)
