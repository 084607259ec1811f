PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNEL_TESTS := tests/jit tests/kernels tests/equivariant tests/sparse/test_layers.py

.PHONY: demo test test-potentials lint bench

demo: $(VENV)/.has-gapless
	$(BIN)/gapless demo $(TEXT)

# Everything on the widest target and in Triton's interpreter, then the tests of generated code on each narrower target.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto
	for target in $$($(BIN)/python -c "from gapless import jit; print(*jit.runnable_targets()[1:])"); do \
		echo "GAPLESS_CPU=$$target"; \
		GAPLESS_CPU=$$target OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto -m "not slow and not interpreted and not gpu" $(KERNEL_TESTS) || exit; \
	done

# These packages pin different versions of e3nn, so each gets an environment of its own on top of the main one.
test-potentials: $(VENV)/.has-dev
	for package in sevenn==0.13.0 mace-torch==0.3.17 nequip==0.19.1; do \
		home=$(VENV)/potentials/$${package%%=*}; \
		$(PYTHON) -m venv $$home; \
		$(BIN)/python -c "import site; print(site.getsitepackages()[0], '$(CURDIR)/src', sep='\n')" \
			> $$(echo $$home/lib/python*/site-packages)/main.pth; \
		$$home/bin/python -m pip install --quiet $$(grep ^torch== constraints.txt) $$package || exit; \
		$$home/bin/python -m pytest -q -rs -m "not interpreted and not gpu" tests/potentials tests/equivariant tests/adapters/test_e3nn.py || exit; \
	done

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.has-gapless: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-dev $(VENV)/.has-bench: $(VENV)/.has-%: $(VENV)/.has-gapless
	$(INSTALL) --editable ".[$*]"
	touch $@
