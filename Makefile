PYTHON ?= python3
RUN := .venv/bin/python
ENGINE_TESTS := tests/test_reference.py tests/test_known_faults.py tests/test_equations.py \
	tests/test_histories.py tests/test_properties.py tests/test_forcing.py tests/test_impulses.py \
	tests/test_stiffness.py tests/test_kinds.py tests/test_taped_histories.py tests/test_plateaus.py \
	tests/test_halts.py tests/test_coincidences.py tests/test_ties.py
# Two processes, with a thread each: PyTorch's threads crawl when they share a core.
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n 2

.PHONY: lab test setup notebooks figures benchmarks

lab: setup
	$(RUN) -m jupyterlab notebooks/00_start_here.ipynb --ServerApp.root_dir=. --allow-root $(ARGS)

test: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(PYTEST) --dist worksteal
	NUMBA_BOUNDSCHECK=1 $(PYTEST) $(ENGINE_TESTS) -k "not pytorch_field and not dde"
	$(PYTEST) --dist loadscope --nbval --nbval-current-env --nbval-cell-timeout 300 notebooks

# Builds the environment, then compiles whatever is not in the cache yet.
setup: .venv/installed
	@echo "Preparing the solver. The first time, it is compiled, which takes up to a minute."
	@$(RUN) -m tools.warm_up

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	@echo "Installing. On Linux, PyTorch with CUDA is several GB; the README shows a smaller way."
	$(RUN) -m pip install -r requirements.txt
	touch $@

notebooks: setup
	$(RUN) -m tools.run_notebooks

figures: setup
	$(RUN) -m figures.make

benchmarks: setup
	$(RUN) -m pip install -r requirements.txt -e ".[peers]"
	set -e; for name in solver network widgets fit stability arrays kinds features first_use growth; do $(RUN) -m benchmarks.$$name; done
