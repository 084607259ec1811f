"""It runs in a fresh process, since pytest resets the warning filters around each test."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, random, warnings
import numpy as np, torch, transformers

config = transformers.BertConfig(
    vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=40
)
model = transformers.BertModel(config)
model.encoder.layer[0].output.dense.weight.data[:, 4:] = 0

def process():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return list(warnings.filters), generators, gc.isenabled(), gc.get_threshold()

def attributes():
    return [(type(m), sorted(vars(m)), m.training) for m in model.modules()], config.to_dict()

before, stock = process(), attributes()
import gapless as gl
assert process() == before, "import"
gl.accelerate(model)
assert process() == before, "accelerate"
gl.restore(model)
assert process() == before, "restore"
assert attributes() == stock
"""


@pytest.mark.slow
def test_importing_accelerating_and_restoring_leave_the_process_and_the_model_as_they_were():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
