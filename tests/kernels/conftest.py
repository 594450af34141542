"""Every test that takes `kernels` runs on each backend that this machine has, in each of its dtypes."""

import os

import pytest
import torch

from pagetide_kernels.reference import ReferenceKernels

HAS_GPU = torch.cuda.is_available()
# The interpreter's bfloat16 products are wrong.
TRITON_BACKENDS = ["triton-float32", "triton-float16", *(["triton-bfloat16"] if HAS_GPU else [])]
CPU_BACKENDS = ["cpu-float32", "cpu-bfloat16"]

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported


def create_kernels(backend):
    name, dtype = backend.split("-")
    if name == "reference":
        return ReferenceKernels(torch.device("cpu"), getattr(torch, dtype))
    if name == "cpu":
        from pagetide_kernels.cpu import CpuKernels

        return CpuKernels(torch.device("cpu"), getattr(torch, dtype))
    pytest.importorskip("triton")
    from pagetide_kernels.triton import TritonKernels

    device = torch.device("cuda" if HAS_GPU else "cpu")
    return TritonKernels(device, getattr(torch, dtype))


@pytest.fixture(scope="session", params=CPU_BACKENDS + TRITON_BACKENDS)
def kernels(request):
    return create_kernels(request.param)


@pytest.fixture(scope="session", params=TRITON_BACKENDS)
def triton_kernels(request):
    return create_kernels(request.param)


# Apart from the input loads and output stores, the INT8 code is the same in float32.
@pytest.fixture(
    scope="session", params=["cpu-bfloat16", *(TRITON_BACKENDS if HAS_GPU else ["triton-float16"])]
)
def int8_kernels(request):
    return create_kernels(request.param)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def use_multiple_threads():
    """Make the CPU kernels divide their work, regardless of OMP_NUM_THREADS."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(2, threads))
    yield
    torch.set_num_threads(threads)
