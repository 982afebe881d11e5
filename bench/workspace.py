"""How long `tunery workspace push` takes when one file among 10,000 has changed."""

import compileall
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import tuneryd

FILES, ROUNDS, TARGET_SECONDS = 10_000, 11, 1.0
SDK = Path(__file__).parents[1] / "sdk"
# As long as a usual Python project's, with patterns of each kind.
IGNORED = "".join(f"*.ext{n}\nbuild{n}/\n/docs/made{n}\n.tool{n}*\n*.p{n}[cod]\n" for n in range(30))


def make_project(root: Path) -> list[Path]:
    rng = random.Random(0)
    paths = [root / f"package{n % 20}/part{n % 1000}/module{n}.py" for n in range(FILES - 1)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(rng.randbytes(int(rng.lognormvariate(7.5, 1)) + 8).hex())
    (root / ".gitignore").write_text(IGNORED)
    return paths


def tunery(folder: Path, env: dict[str, str], *arguments: str) -> tuple[float, float]:
    """A whole process's seconds, by the wall clock and of CPU."""
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "tunery", "workspace", *arguments]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    took, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert result.returncode == 0, result.stderr
    return took, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def contents(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


with tempfile.TemporaryDirectory() as scratch:
    project, copy = Path(scratch, "project"), Path(scratch, "copy")
    paths = make_project(project)
    compileall.compile_dir(SDK / "tunery", quiet=1)
    with tuneryd.standalone(Path(scratch)) as up:
        env = os.environ | {"TUNERY_URL": up.client.url, "TUNERY_API_KEY": up.client.key}
        env |= {"PYTHONPATH": str(SDK), "XDG_CACHE_HOME": f"{scratch}/cache"}
        first, _ = tunery(project, env, "push")
        rounds = []
        for path in random.Random(1).sample(paths, ROUNDS):
            path.write_text(path.read_text() + "\n# changed\n")
            rounds.append(tunery(project, env, "push"))
        copy.mkdir()
        pull, _ = tunery(copy, env, "pull", "project")
        assert len(up.client.every("/v1/workspaces/project/snapshots")) == 1 + ROUNDS
    pushed = contents(project)
    assert len(pushed) == FILES and contents(copy) == pushed

walls, cpus = zip(*rounds, strict=True)
median = statistics.median(walls)
print(f"first push, {sum(map(len, pushed.values())) / 1e6:.0f} MB:  {first:.2f} s")
print(f"one changed file:   {median:.2f} s ({min(walls):.2f} to {max(walls):.2f})")
print(f"  the client's CPU: {statistics.median(cpus):.2f} s")
print(f"pull of everything: {pull:.2f} s")
assert median < TARGET_SECONDS, f"the target is {TARGET_SECONDS} s"
