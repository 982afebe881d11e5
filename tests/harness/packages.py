"""Made-up packages and images, and the loopback servers that hand them out."""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile

from harness import containers, intranet, web
from harness.pythons import CONDA_PREFIX

# The large parts of a Python that no test needs.
SPARE = "__pycache__ site-packages *test* config-* idlelib ensurepip lib2to3 *tkinter* *sqlite3* _codecs_*"


class Index(intranet.PackageIndex):
    def publish(self, name, version, requires=(), command=None):
        """A package that knows its `VERSION`. Its `command` prints that of the module it is given."""
        files = {
            f"{name}/__init__.py": f"VERSION = {version!r}\n",
            f"{name}/cli.py": "import sys\ndef main():\n    print(__import__(sys.argv[1]).VERSION)\n",
        }
        if command:
            entry = f"[console_scripts]\n{command} = {name}.cli:main\n"
            files[f"{name}-{version}.dist-info/entry_points.txt"] = entry
        self.add_made_up(name, version, requires, files)

    def publish_python(self, prefix, version):
        """Offers an installation to uv, and gives the address for UV_PYTHON_DOWNLOADS_JSON_URL."""
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
            for part in "bin", "lib":
                archive.add(prefix / part, f"python/{part}", filter=_unless_spare)
        self.pages["/python.tar.gz"] = web.Page(packed.getvalue())
        offer = {
            "name": "cpython",
            "arch": {"family": platform.machine(), "variant": None},
            "os": "linux",
            "libc": "gnu",
            **dict(zip(("major", "minor", "patch"), map(int, version.split(".")), strict=True)),
            "url": f"{self.url}/python.tar.gz",
        }
        key = f"cpython-{version}-linux-{platform.machine()}-gnu"
        self.pages["/pythons.json"] = web.Page(json.dumps({key: offer}).encode())
        return f"{self.url}/pythons.json"

    def wheel(self, name, version):
        return self.pages[f"/files/{name}-{version}-py3-none-any.whl"]

    @property
    def settings(self):
        """Keeps uv to this server, where it finds no Python to download."""
        return {"UV_DEFAULT_INDEX": f"{self.url}/simple", "UV_PYTHON_INSTALL_MIRROR": f"{self.url}/pythons"}


class Registry(web.Site):
    """Plain HTTP, which Apptainer takes with APPTAINER_NOHTTPS."""

    def publish(self, name, root):
        """Serves a folder as an image of one layer, and gives its address."""
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            for path in root.iterdir():
                archive.add(path, path.name)
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer.getvalue())]},
        }

        def blob(kind, body):
            self.pages[f"/v2/{name}/blobs/{_digest(body)}"] = web.Page(body)
            return {
                "mediaType": f"application/vnd.oci.image.{kind}",
                "digest": _digest(body),
                "size": len(body),
            }

        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": blob("config.v1+json", json.dumps(config).encode()),
            "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer.getvalue(), 1))],
        }
        page = web.Page(json.dumps(manifest).encode(), headers={"Content-Type": manifest["mediaType"]})
        self.pages["/v2/"] = web.Page(b"{}")
        for reference in "1", _digest(page.body):
            self.pages[f"/v2/{name}/manifests/{reference}"] = page
        return f"docker://127.0.0.1:{self.port}/{name}:1"


def image_with_python(folder):
    """`containers.build_image`, with a bare Python of its own."""
    containers.build_image(folder)
    python, prefix = (CONDA_PREFIX / "bin/python").resolve(), folder / "usr/local"
    spare = shutil.ignore_patterns(*SPARE.split())
    library = shutil.copytree(CONDA_PREFIX / "lib" / python.name, prefix / "lib" / python.name, ignore=spare)
    (prefix / "bin").mkdir()
    shutil.copy(python, prefix / "bin/python3")
    modules = (CONDA_PREFIX / path.relative_to(prefix) for path in library.glob("lib-dynload/*.so"))
    linked = subprocess.check_output(["ldd", python, *modules], text=True)
    for path in set(re.findall(rf"({re.escape(str(CONDA_PREFIX))}\S+) \(0x", linked)):
        shutil.copy(path, prefix / "lib")
    return folder


def _unless_spare(member):
    return None if member.name.endswith(("__pycache__", "terminfo", ".a")) else member


def _digest(body):
    return f"sha256:{hashlib.sha256(body).hexdigest()}"
