# PYTHON chooses the interpreter. By default .venv gets the version in .python-version if it is installed, else python3.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
# Resolved outside the checkout, where pyenv would reject python3 if it lacks the version in .python-version.
SYSTEM_PYTHON = $(shell cd / && python3 $(PRINT_EXECUTABLE))
PINNED_PYTHON = $(shell python$(file <.python-version) $(PRINT_EXECUTABLE) 2>/dev/null)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
MINUTES ?= 10
BIN := .venv/bin
INSTALLED := .venv/installed
THREADED := tests/engine/test_real_weights.py

.PHONY: serve lint test test-unit test-kernels soak survey lock

serve: $(INSTALLED)
	$(BIN)/pagetide serve $(MODEL) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An engine's threads spin-wait for each other, which is very slow on shared cores. So parallel tests get one
# thread each, and the comparison with transformers runs alone with all of them.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder \
	  tests $(addprefix --ignore ,$(THREADED) tests/cluster tests/gpu)
	$(BIN)/pytest $(THREADED)

# Only files with the marker are collected, since importing the others takes longer than these tests.
test-unit: $(INSTALLED)
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -m unit $$(grep -rl --include '*.py' pytest.mark.unit tests)

test-kernels: $(INSTALLED)
	$(BIN)/pytest tests/kernels

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak --minutes $(MINUTES) --model $(MODEL)

# Compares every causal model of transformers with the transformers backend, and writes its allowlist and the
# tables in docs/models.md. ARGS limits it to some model types.
survey: $(INSTALLED)
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python -m tests.survey $(ARGS)

# Resolves the latest releases that work together.
lock:
	rm -rf .venv
	echo '# Every package that make and the images install. `make lock` writes it.' >constraints.txt
	$(MAKE) $(INSTALLED)
	$(BIN)/pip freeze --exclude-editable >>constraints.txt

include bench.mk
include cluster.mk
include gpu.mk

.venv/pyvenv.cfg: .python-version
	$(or $(PYTHON),$(PINNED_PYTHON),$(SYSTEM_PYTHON)) -m venv --clear .venv

$(INSTALLED): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
