"""The SDK as its users install it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from harness import tuneryd

SDK = Path(__file__).parents[1] / "sdk"


def test_the_wheel_has_every_module_its_types_and_the_command(tmp_path):
    uv = tuneryd.run("install").stdout.strip()
    env = os.environ | {"UV_CACHE_DIR": f"{os.environ['TUNERY_CACHE_DIR']}/uv-cache"}
    subprocess.run(
        [uv, "build", "--quiet", "--wheel", "--python", sys.executable, "-o", tmp_path, SDK],
        env=env,
        check=True,
    )
    [path] = tmp_path.glob("tunery-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    modules = {str(module.relative_to(SDK)) for module in (SDK / "tunery").rglob("*.py")}
    assert {name for name in names if name.startswith("tunery/")} == modules | {"tunery/py.typed"}
    assert "tunery = tunery.cli:main" in entry_points
