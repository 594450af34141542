"""A GPU that torch cannot use is an error, and torch accepts our arguments to NCCL."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from pagetide.config.engine import EngineConfig
from pagetide.errors import StartupError
from pagetide.worker.device import check_device


def install_driver(monkeypatch, init_status):
    def get_version(pointer):
        pointer._obj.value = 12040

    driver = SimpleNamespace(cuInit=lambda flags: init_status, cuDriverGetVersion=get_version)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("init_status", [0, 803], ids=["old driver", "driver mismatch"])
def test_unusable_driver_error_names_both_versions(monkeypatch, device, init_status):
    install_driver(monkeypatch, init_status)
    with pytest.raises(StartupError, match=rf"CUDA 13\.2.*CUDA 12\.4.*returned {init_status}"):
        check_device(EngineConfig(model="m", device=device))
    check_device(EngineConfig(model="m", device="cpu"))


def test_driver_without_a_gpu_fails_only_if_cuda_is_required(monkeypatch):
    install_driver(monkeypatch, init_status=100)
    check_device(EngineConfig(model="m", device="auto"))
    with pytest.raises(StartupError, match="no GPU is visible"):
        check_device(EngineConfig(model="m", device="cuda"))


@pytest.mark.skipif(
    torch.cuda.is_available() or not distributed.is_nccl_available(), reason="needs NCCL, no GPU"
)
def test_nccl_constructor_accepts_the_arguments_and_fails_only_for_lack_of_a_gpu():
    # In a subprocess, because the backend's destructor aborts if its constructor found no GPU.
    script = """
import torch
from pagetide.distributed.group import create_backend
create_backend(torch.distributed.HashStore(), 0, 1, torch.device("cuda", 0))
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "TypeError" not in stderr
    assert re.search("no NVIDIA driver|no GPUs found|CUDA driver", stderr), stderr
