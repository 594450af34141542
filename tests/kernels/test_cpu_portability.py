"""The CPU kernels as they compile for processors other than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 processors")

# This processor may lack the instructions, so programs are compiled and never run.
COMPILE_ONLY = """
from pagetide_kernels.cpu.program import Program
Program.run = lambda self, rows: None
import pagetide_kernels.cpu.__main__
"""
AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq"
requires_all_variants = pytest.mark.skipif(
    not os.environ.get("PAGETIDE_ALL_VARIANTS"), reason="slow: set PAGETIDE_ALL_VARIANTS=1"
)


def run_python(cpu_name, cpu_features, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_bfloat16_kernels_pass_with_only_avx2():
    selection = "cpu-bfloat16 and not test_cpu_families"
    if not os.environ.get("PAGETIDE_ALL_VARIANTS"):  # each quantized format takes a second to compile
        selection += " and (not quantized.py or test_every_finite_code_is_decoded)"
    options = ["-qx", "-k", selection, "-p", "no:cacheprovider"]
    run_python("haswell", "+avx,+avx2,+fma", "-m", "pytest", Path(__file__).parent, *options)


@requires_all_variants
def test_quantized_kernels_pass_without_x86_extensions():
    """They then use only LLVM's portable instructions, as on Arm."""
    options = ["-qx", "-k", "cpu-bfloat16", "-p", "no:cacheprovider"]
    run_python(
        "nehalem", "-avx,-f16c", "-m", "pytest", Path(__file__).with_name("test_quantized.py"), *options
    )


@requires_all_variants
@pytest.mark.parametrize(
    ("cpu_name", "cpu_features"),
    [("skylake-avx512", AVX512), ("znver4", f"{AVX512},+avx512vnni,+avx512bf16")],
    ids=["skylake", "zen4"],
)
def test_kernels_compile_for_avx512(cpu_name, cpu_features):
    run_python(cpu_name, cpu_features, "-c", COMPILE_ONLY)
