"""Made-up packages and images, and the loopback servers that hand them out."""

import gzip
import hashlib
import io
import json
import platform
import tarfile

from harness import intranet, web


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


def _digest(body):
    return f"sha256:{hashlib.sha256(body).hexdigest()}"
