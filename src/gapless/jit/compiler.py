"""Turns LLVM IR into machine code in this process."""

import functools
import os
import threading

import llvmlite.binding as llvm

from . import cache
from .target import Target

# Held while LLVM works, and across a fork, so that no child inherits LLVM in the middle of a call.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_PIPELINE = "O2, no vectoriser"  # part of the cache key: change it together with `_optimised`
_FEW_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "loop_unroll", "instruction_combine")
TIDY = "; needs few passes\n"  # the first line of a module that does
_engines: list[llvm.ExecutionEngine] = []  # an engine owns its code, and kernels live as long as the process


def cache_key(source: str, target: Target) -> str:
    return cache.key_for(source, repr(target), str(llvm.llvm_version_info), _PIPELINE)


def object_code(source: str, target: Target) -> bytes:
    """The module `source`, compiled or read from the cache."""
    key = cache_key(source, target)
    code = cache.read(key)
    if code is None:
        code = compiled(source, target)
        cache.write(key, code)
    return code


def compiled(source: str, target: Target) -> bytes:
    with lock:
        machine = _machine(target)
        return machine.emit_object(_optimised(source, machine))


def load(name: str, code: bytes, target: Target) -> int:
    """The address of function `name` in the object code."""
    with lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)


def assembly(source: str, target: Target) -> str:
    """The module's assembly, for any target that LLVM knows."""
    with lock:
        machine = _machine(target)
        return machine.emit_assembly(_optimised(source, machine))


def _optimised(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    if source.startswith(TIDY):
        manager = llvm.create_new_module_pass_manager()
        for name in _FEW_PASSES:
            getattr(manager, f"add_{name}_pass")()
    else:
        manager = passes.getModulePassManager()
    manager.run(module, passes)
    return module


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=3, jit=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
