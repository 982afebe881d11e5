import json
from pathlib import Path

from tunery_runtime import task
from tunery_runtime.environments import conda, entry, images, overlay, pyproject, requirements
from tunery_runtime.environments.build import Build, say

KINDS = {
    "requirements": requirements.build,
    "pyproject": pyproject.build,
    "conda": conda.build,
    "extra_packages": overlay.build,
    "image": images.build,
}


def main(given: task.Task) -> None:
    folder, definition = Path(given["folder"]), given["definition"]
    [kind] = (kind for kind in KINDS if definition[kind] is not None)
    with entry.locked(folder) as lock:
        if entry.is_complete(folder):
            say("The environment has been built by another job.")
            return
        say(f"Building the environment from its `{kind}`. This happens once on each cluster.")
        with entry.filling(folder) as scratch:
            build = Build(
                folder=folder,
                scratch=scratch,
                lock=lock,
                python=definition["python"],
                uv=given["uv"],
                conda_cache=Path(given["conda_cache"]),
                runtime_python=given["runtime_python"],
                container_runtime=given["container_runtime"],
            )
            activation = KINDS[kind](build, definition[kind])  # type: ignore[operator]
            (folder / "environment.json").write_text(json.dumps(activation._asdict()))
    say("The environment is ready.")


if __name__ == "__main__":
    task.run(main)
