"""`pagetide serve` works when installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.servers import MODEL, run_server

ROOT = Path(__file__).parent.parent


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install_package(source, environment):
    """Return the new environment's `pagetide`."""
    venv.create(environment)
    python = environment / "bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run_command(*pip, "install", "--quiet", "--no-deps", "--no-compile", source)
    packages = Path(
        run_command(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    )
    # Reuse the dependencies. That directory's own .pth files, which name the checkout, are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for package in "pagetide", "pagetide_kernels", "pagetide_operator":
        origin = run_command(
            python, "-P", "-c", f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
        )
        assert Path(origin.strip()).is_relative_to(environment)
    return environment / "bin/pagetide"


def test_git_url_installs_the_command(tmp_path):
    assert "--max-model-len" in run_command(
        install_package(f"git+{ROOT.as_uri()}", tmp_path), "serve", "--help"
    )


def test_wheel_installs_a_working_server(tmp_path):
    run_command(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    pagetide = install_package(next(tmp_path.glob("pagetide-*.whl")), tmp_path / "environment")
    with run_server(command=[pagetide], cwd=tmp_path) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        response = server.client.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=16
        )
    assert "Paris" in response.choices[0].message.content
