"""`gapless doctor`: what gapless finds on this machine, and whether its kernels work."""

import importlib.metadata
import platform
from collections.abc import Iterator

import llvmlite.binding as llvm
import torch
import torch.nn.functional as F
from rich.console import Console

from ..jit import amx, cache, current_target, runnable_targets, threads
from ..kernels import devices
from ..measure import seconds
from ..ragged import pack


def doctor(console: Console) -> int:
    target, accelerator = current_target(), torch.accelerator.current_accelerator(check_available=True)
    taken, error = seconds(_attention_error)
    entries, writable = cache.survey()
    sound = error < 1e-4
    llvmlite = importlib.metadata.version("llvmlite")
    bf16 = "AMX" if amx.is_usable(target) else "AVX-512 BF16" if target.multiplies_pairs else "fp32"
    caches = f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB"
    facts = {
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, llvmlite {llvmlite}",
        "target": f"{target.name}, tuned for {target.tuned_for}; this CPU runs {', '.join(runnable_targets())}",
        "vectors": f"{target.registers} registers of {target.vector_bytes * 8} bits; {caches}; bf16 products in {bf16}",
        "threads": f"{torch.get_num_threads()}, on {threads.runtime_name()}",
        "CPU back end": f"generated code, LLVM {'.'.join(map(str, llvm.llvm_version_info))}",
        "GPU back end": _gpu_back_end(accelerator),
        "cache": f"{cache.cache_folder()} ({entries} kernels{'' if writable else '; not writable'})",
        "check": f"attention {'ok' if sound else 'WRONG'}: differs from torch by {error:.1e}; took {taken:.2f} s",
    }
    for name, fact in facts.items():
        console.print(f"{name:<14}{fact}", soft_wrap=True)
    if accelerator and accelerator.type in devices.GPUS:
        for index in range(torch.cuda.device_count()):
            for name, fault in gpu_checks(torch.device("cuda", index)):
                console.print(f"{f'cuda:{index}':<14}{name} {f'WRONG: {fault}' if fault else 'ok'}", soft_wrap=True)
                sound = sound and not fault
    return 0 if sound else 1


def gpu_checks(device: torch.device, only: str | None = None) -> Iterator[tuple[str, str | None]]:
    """Each GPU kernel's name and its first fault, if any, whatever an earlier run has found."""
    from ..kernels.attention.gpu import flash
    from ..kernels.first_run import everything

    checks = [(each, each.examples) for each in everything() if each.examples]
    for each, kinds in checks + [(flash.attend, flash.EXAMPLES)] * flash.is_available(device):
        if only in (None, each.name):
            yield each.name, next(filter(None, (each.fault(kind, device) for kind in kinds)), None)


def _gpu_back_end(accelerator: torch.device | None) -> str:
    if accelerator is None:
        return "no GPU found"
    if accelerator.type not in devices.GPUS:
        return f"{accelerator}: plain torch" + ", since Triton is not installed" * (accelerator.type == "cuda")
    return f"Triton kernels on {torch.cuda.get_device_name()}; their first check takes a minute or two"


def _attention_error() -> float:
    items = [torch.randn(length, 4, 64) for length in (3, 0, 130, 41)]
    x = pack(items).transpose(1, 2)
    heads_first = [item.transpose(0, 1) for item in items]
    alone = [F.scaled_dot_product_attention(y, y, y).transpose(0, 1) for y in heads_first]
    return (F.scaled_dot_product_attention(x, x, x).values() - torch.cat(alone)).abs().max().item()
