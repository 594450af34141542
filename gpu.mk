# test-gpu and bench-gpu install nothing: they run the checkout with the interpreter's own torch. docs/gpu.md lists what it needs.
.PHONY: bench-gpu find-gpu test-gpu test-gpu-engine test-gpu-families test-gpu-kernels test-min-versions

HOST_PYTHON = $(or $(PYTHON),$(SYSTEM_PYTHON))
GPU_PYTHON = PYTHONPATH=.:kernels:server$(if $(PYTHONPATH),:$(PYTHONPATH)) PYTHONUNBUFFERED=1 $(HOST_PYTHON)
GPU_PYTEST = env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest $(ARGS)

find-gpu:
ifneq ($(TRITON_INTERPRET),1)
	@$(HOST_PYTHON) -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null \
	  || { echo "No GPU: $(HOST_PYTHON) has no torch that sees one. TRITON_INTERPRET=1 makes a dry run without one." >&2; exit 1; }
endif

# One after the other, since the engine's tests measure the whole card's memory.
test-gpu: find-gpu
	@$(MAKE) --no-print-directory --jobs 1 --keep-going --assume-old find-gpu test-gpu-kernels test-gpu-engine test-gpu-families

# Most of their time goes into compiling, so they share the cores.
test-gpu-kernels: find-gpu
	OMP_NUM_THREADS=1 timeout --signal INT --kill-after 10 270 $(GPU_PYTEST) -p xdist.plugin -n auto --maxprocesses 12 \
	  tests/kernels -k 'not cpu and not test_triton_compile and not test_gpu_commands'

test-gpu-engine: find-gpu
	timeout --signal INT --kill-after 10 240 $(GPU_PYTEST) tests/gpu --ignore tests/gpu/test_families.py

# One process for each family. More would not fit in the card's memory.
test-gpu-families: find-gpu
	OMP_NUM_THREADS=$(or $(OMP_NUM_THREADS),4) timeout --signal INT --kill-after 10 240 $(GPU_PYTEST) tests/gpu/test_families.py \
	  $(if $(filter 1,$(TRITON_INTERPRET)),,-p xdist.plugin -n 4 --dist worksteal)

bench-gpu: find-gpu
	@$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# GPU hosts have older versions than .venv. This is a dry run of the GPU path on those versions, without a GPU.
MIN_VERSIONS := $(CURDIR)/.cache/min-versions

test-min-versions: $(MIN_VERSIONS)/installed
	TRITON_INTERPRET=1 $(MAKE) --no-print-directory test-gpu-families bench-gpu PYTHON=$(MIN_VERSIONS)/bin/python
	TRITON_INTERPRET=1 $(MAKE) --no-print-directory test-gpu-engine PYTHON=$(MIN_VERSIONS)/bin/python \
	  ARGS='tests/kernels/test_triton_compile.py tests/kernels/test_triton_speculation.py'

# Triton 3.6's interpreter converts arrays to scalars, which NumPy 2.4 rejects.
$(MIN_VERSIONS)/installed: gpu.mk
	micromamba create --yes --quiet --prefix $(MIN_VERSIONS) --channel conda-forge python=3.12 pip
	$(MIN_VERSIONS)/bin/python -m pip install --no-compile 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*' \
	  'numpy<2.4' psutil pytest safetensors
	touch $@
