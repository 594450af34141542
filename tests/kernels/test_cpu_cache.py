"""A server starts from the kernels that its image was built with."""

import shutil
from pathlib import Path

import pytest

from pagetide_kernels.cpu import compiler

pytestmark = pytest.mark.unit

get_cache_directory = compiler._get_cache_directory.__wrapped__


@pytest.fixture(autouse=True)
def create_prebuilt_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGETIDE_KERNEL_CACHE", str(tmp_path / "image"))
    directory = get_cache_directory()
    for name in "ab":
        (directory / name).write_text("machine code")
    monkeypatch.setenv("PAGETIDE_PREBUILT_KERNELS", str(tmp_path / "image"))
    monkeypatch.setenv("PAGETIDE_KERNEL_CACHE", str(tmp_path / "pod"))


def test_prebuilt_kernels_are_copied_to_writable_directory(tmp_path):
    directory = get_cache_directory()
    assert list((tmp_path / "pod").iterdir()) == [directory]
    assert [path.read_text() for path in directory.iterdir()] == ["machine code"] * 2


def test_failed_copy_leaves_no_partial_file(monkeypatch):
    def copy_until_disk_full(source, target):
        Path(target).write_text("mach")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_until_disk_full)
    assert list(get_cache_directory().iterdir()) == []
