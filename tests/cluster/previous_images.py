"""The previous release's images: its source as one layer over the current images, imported into containerd.

A build would export and import every base layer again. These archives have only the new blobs.
"""

import hashlib
import io
import json
import tarfile

from tests.cluster.kubectl import run_command
from tests.support.previous_release import PREVIOUS_VERSION

_INSTALL_PATH = "/opt/previous"
_PYTHON_PATH = [*(f"{_INSTALL_PATH}/{name}" for name in ("server", "kernels", "operator")), "/opt/torch"]
# The release shipped with Python 3.11, whose default TLS context accepts the test cluster's CA.
_SITE_CUSTOMIZE = """\
import _ssl

_ssl.VERIFY_X509_STRICT = 0
"""


def import_previous_images(release_directory):
    """`release_directory` is from `extract_previous_release`. The images' tag is PREVIOUS_VERSION."""
    (release_directory / "server/sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    release_directory.chmod(0o755)  # Pods do not run as its owner.
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(release_directory, _INSTALL_PATH)
    for name in "localhost/pagetide-control:{}", "localhost/pagetide-server:{}-cpu":
        archive_path = release_directory / "image.tar"
        _write_archive(archive_path, name.format("test"), name.format(PREVIOUS_VERSION), layer.getvalue())
        _run_ctr("images", "import", archive_path)


def _write_archive(path, base_name, name, layer):
    files = {"oci-layout": json.dumps({"imageLayoutVersion": "1.0.0"}).encode()}

    def add_blob(media_type, content):
        digest = hashlib.sha256(content).hexdigest()
        files[f"blobs/sha256/{digest}"] = content
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}

    listing = _run_ctr("images", "list", f"name=={base_name}")
    manifest = _read_json_blob(next(word for word in listing.split() if word.startswith("sha256:")))
    config = _read_json_blob(manifest["config"]["digest"])
    layer_descriptor = add_blob("application/vnd.docker.image.rootfs.diff.tar", layer)
    config["rootfs"]["diff_ids"].append(layer_descriptor["digest"])
    config["config"]["Env"].append(f"PYTHONPATH={':'.join(_PYTHON_PATH)}")
    manifest["layers"].append(layer_descriptor)
    manifest["config"] = add_blob(manifest["config"]["mediaType"], json.dumps(config).encode())
    descriptor = add_blob(manifest["mediaType"], json.dumps(manifest).encode())
    descriptor["annotations"] = {"io.containerd.image.name": name}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [descriptor]}).encode()
    with tarfile.open(path, "w") as tar:
        for file_name, content in files.items():
            member = tarfile.TarInfo(file_name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def _read_json_blob(digest):
    return json.loads(_run_ctr("content", "get", digest))


def _run_ctr(*arguments):
    return run_command("ctr", "--namespace=k8s.io", *arguments)
