PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist worksteal
ON_THE_CPU := -m "not slow and not long and not interpreted and not gpu"
OUT ?= benchmarks/results/gpu
PYTHONS ?= 3.12 3.13 3.14
KERNEL_TESTS := tests/jit tests/kernels
LAYER_TESTS := tests/equivariant tests/sparse/test_layers.py
# Runs the tests $(2) on the slice $(1) of the targets that this CPU can run, the widest first.
on_targets = for target in $$($(BIN)/python -c "from gapless import jit; print(*jit.runnable_targets()[$(1)])"); do \
	echo "GAPLESS_CPU=$$target"; GAPLESS_CPU=$$target $(PYTEST) $(ON_THE_CPU) $(2) || exit; done
# Makes an environment that sees the main one's packages after its own.
on_top = $(PYTHON) -m venv $(1) && $(call see_main,$(1))
see_main = $(BIN)/python -c "import site; print(site.getsitepackages()[0], '$(CURDIR)/src', sep='\n')" \
	> $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")/main.pth
LAMMPS := $(abspath $(VENV))/lammps
IN_LAMMPS := PATH=$(LAMMPS)/bin:$$PATH LD_LIBRARY_PATH=$(LAMMPS)/lib

.PHONY: demo test test-long test-potentials test-lammps test-oldest test-newest test-arm test-install lint docs bench bench-potentials gpu gpu-tests gpu-bench

demo: $(VENV)/.has-gapless
	$(BIN)/gapless demo $(TEXT)

# The widest target and Triton's interpreter, then the tests of generated code on AVX2, if that is narrower.
# What would take this too near to 15 minutes is in test-long.
test: lint
	$(PYTEST) -m "not example and not long"
	$(call on_targets,1:-1,$(KERNEL_TESTS))

test-long: $(VENV)/.has-dev
	$(PYTEST) -m "example or long"
	$(call on_targets,-1:,$(KERNEL_TESTS))
	$(call on_targets,1:,$(LAYER_TESTS))

# These packages pin different versions of e3nn, so each gets an environment of its own on top of the main one.
test-potentials: $(VENV)/.has-dev
	for package in sevenn==0.13.0 mace-torch==0.3.17 nequip==0.19.1; do \
		home=$(VENV)/potentials/$${package%%=*}; \
		$(call on_top,$$home); \
		$$home/bin/python -m pip install --quiet $$(grep ^torch== constraints.txt) $$package || exit; \
		$$home/bin/python -m pytest -q -rs -m "not interpreted and not gpu" tests/potentials tests/equivariant tests/adapters/test_e3nn.py || exit; \
	done

# conda-forge's LAMMPS, on 1, 2 and 4 ranks of this machine. It needs micromamba.
test-lammps: $(LAMMPS)/.has-sevenn
	$(IN_LAMMPS) python -m pytest -q -rs tests/potentials/test_lammps.py

$(LAMMPS)/.has-sevenn: | $(VENV)/.has-dev
	micromamba create --yes --quiet --prefix $(LAMMPS) --channel conda-forge 'lammps=*=cpu*openmpi*' mpi4py \
		python=$$($(BIN)/python -c "import sys; print(*sys.version_info[:2], sep='.')")
	$(call see_main,$(LAMMPS))
	$(LAMMPS)/bin/python -m pip install --quiet $$(grep ^torch== constraints.txt) sevenn==0.13.0
	touch $@

# The oldest torch that pyproject.toml declares, likewise.
test-oldest: $(VENV)/.has-dev
	$(call on_top,$(VENV)/oldest)
	$(VENV)/oldest/bin/python -m pip install --quiet torch==2.11.0
	OMP_WAIT_POLICY=passive $(VENV)/oldest/bin/python -m pytest -q -n auto -m "not slow and not long and not interpreted and not gpu"

# conda-forge's newest torch, on each newer Python. It needs micromamba. Where that torch is too old, pip replaces it
# with one that would load the system's C++ library, which is older than conda-forge's packages need.
test-newest: $(foreach version,$(PYTHONS),$(VENV)/newest/$(version)/.has-dev)
	for version in $(PYTHONS); do \
		home=$(abspath $(VENV))/newest/$$version; \
		OMP_WAIT_POLICY=passive LD_LIBRARY_PATH=$$home/lib $$home/bin/python -m pytest -q -n auto \
			-m "not example and not long and not interpreted and not gpu" $(ARGS) || exit; \
	done

$(VENV)/newest/%/.has-dev: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=$* pip pytorch-cpu 'numpy<2.4'
	grep -v ^torch== constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --editable ".[dev]"
	touch $@

# The NEON kernels, under emulation. It needs Debian's qemu-user and libc6-arm64-cross, and micromamba.
test-arm: $(VENV)/.has-dev
	tests/emulate_arm.sh $(VENV) -m pytest -q $(ON_THE_CPU) $(or $(ARGS),$(KERNEL_TESTS))

# The committed tree, from a wheel and from a git URL, in an environment that has only the required dependencies.
test-install: $(VENV)/.has-dev
	home=$$(mktemp -d) && trap 'rm -rf $$home' EXIT && git clone --quiet . $$home/clone && \
	$(BIN)/python -m build --outdir $$home $$home/clone > /dev/null && $(PYTHON) -m venv $$home/venv && cd $$home && \
	for source in $$home/*.whl git+file://$$home/clone; do \
		venv/bin/pip install --quiet --constraint clone/constraints.txt $$source && venv/bin/gapless demo && \
		venv/bin/pip uninstall --quiet --yes gapless || exit; \
	done

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# After `make test-potentials`, whose environment for MACE it uses.
bench-potentials: $(LAMMPS)/.has-sevenn
	$(VENV)/potentials/mace-torch/bin/python -m pip install --quiet symmetrix-xl==0.3.0
	$(VENV)/potentials/mace-torch/bin/python -m benchmarks potentials --only MACE --out benchmarks/results/mace
	$(IN_LAMMPS) python -m benchmarks potentials --only SevenNet --out benchmarks/results/sevennet

# On a machine with a GPU, in its own Python, with no network. The benchmarks run even if a test fails.
gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU here.')"
	$(MAKE) --keep-going gpu-tests gpu-bench

# Whole models first, then each kernel. The log has a line for each test as it ends.
gpu-tests: SHELL := bash -o pipefail
gpu-tests:
	mkdir -p $(OUT)
	PYTHONPATH=src PYTHONUNBUFFERED=1 $(PYTHON) -m pytest -v -m gpu -n 8 --continue-on-collection-errors \
		--junitxml=$(OUT)/tests.xml $$(ls -d tests/gpu; ls -d tests/*/ | grep -v tests/gpu/) 2>&1 | tee $(OUT)/tests.log

gpu-bench:
	PYTHONPATH=src $(PYTHON) -m benchmarks --device cuda --out $(OUT) $(ARGS)

$(VENV)/.has-gapless: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-dev $(VENV)/.has-bench: $(VENV)/.has-%: $(VENV)/.has-gapless
	$(INSTALL) --editable ".[$*]"
	touch $@
