"""What `import gapless` adds to `import torch`, in a new process."""

import compileall
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import gapless

from ..harness import OURS, Case, Contender, Context, Target

_IMPORT = "import time, torch; start = time.perf_counter(); import gapless; print(time.perf_counter() - start)"


def importing(context: Context) -> Case:
    compileall.compile_dir(Path(gapless.__file__).parent, quiet=1)  # as pip does
    taken: list[float] = []

    def run() -> None:
        taken.append(float(subprocess.check_output([sys.executable, "-c", _IMPORT])))

    target = Target("milliseconds for gapless", lambda _: 1e3 * statistics.median(taken), 150, True)
    return Case(
        "The time is the whole process's.", {OURS: partial(Contender, run)}, [target], 7, 0, counts_memory=False
    )


CASES = {"import gapless": importing}
