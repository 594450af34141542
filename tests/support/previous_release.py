"""The previous release's code, for tests in which both releases run side by side, as during an upgrade."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

PREVIOUS_VERSION = "0.3.0"
PREVIOUS_COMMIT = "be49924"

_REPOSITORY_ROOT = Path(__file__).parents[2]
_SOURCE_DIRECTORIES = ("server", "kernels", "operator")


def extract_previous_release(directory):
    """Extract the release into `directory`, and return an environment in which Python imports it.

    Pass the result as `env` to a subprocess. Outside CI, a checkout without that commit skips the test.
    """
    command = ["git", "-C", _REPOSITORY_ROOT, "archive", PREVIOUS_COMMIT, "charts", *_SOURCE_DIRECTORIES]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        end_test = pytest.fail if os.environ.get("CI") else pytest.skip
        end_test(f"Commit {PREVIOUS_COMMIT} is not in this checkout: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    # Without its own metadata, the release would report the installed version.
    metadata_path = directory / "server" / f"pagetide-{PREVIOUS_VERSION}.dist-info" / "METADATA"
    metadata_path.parent.mkdir()
    metadata_path.write_text(f"Metadata-Version: 2.1\nName: pagetide\nVersion: {PREVIOUS_VERSION}\n")
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(directory / name) for name in _SOURCE_DIRECTORIES)}
