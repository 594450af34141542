"""`python -m pagetide_kernels.triton` checks every requirement of the Triton backend except the GPU."""

import re
import sys
import tempfile
from importlib.metadata import requires, version
from pathlib import Path
from subprocess import CalledProcessError

import torch
import triton
from triton.runtime.build import compile_module_from_src

_EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
"""

if not torch.version.cuda:
    sys.exit(f"torch {torch.__version__} has no CUDA support: install a CUDA build.")

pins = [pin[1] for line in requires("torch") or () if (pin := re.match(r"triton *[=~]= *(\d+\.\d+\.)", line))]
if not version("triton").startswith(tuple(pins)):
    sys.exit(
        f"Triton {version('triton')} is not the version that torch {torch.__version__} requires: install it."
    )

cache_directory = Path(triton.knobs.cache.dir)
try:
    cache_directory.mkdir(parents=True, exist_ok=True)
    # An empty cache forces the C compiler to run, as it does when Triton builds a launcher.
    with tempfile.TemporaryDirectory(dir=cache_directory) as triton.knobs.cache.dir:
        compile_module_from_src(_EXTENSION, "probe")
except OSError as error:
    sys.exit(f"Triton cannot write its cache ({error}): set TRITON_CACHE_DIR to a writable directory.")
except (RuntimeError, CalledProcessError) as error:
    sys.exit(f"Triton cannot build a launcher ({error}): install a C compiler and Python's headers.")

versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {version('triton')}"
print(f"{versions}, cache in {cache_directory}")
