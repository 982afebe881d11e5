"""Reading the definitions of environments, as people write them."""

import json
import os
from dataclasses import replace

import pytest

from tunery_runtime.environments import conda, images, interpreters, overlay, pyproject, requirements
from tunery_runtime.environments.build import Build
from tunery_runtime.task import InputError


@pytest.fixture
def build(tmp_path):
    folder = tmp_path / "an env"
    folder.mkdir()
    with (tmp_path / "lock").open("w") as lock:
        yield Build(folder, tmp_path, lock.fileno(), None, "uv", tmp_path, None, None)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        *((line, "names another file") for line in ["-r base.txt", "-rbase.txt", "--constraint=c.txt"]),
        *(
            (line, "is a local path")
            for line in [
                "-e .",
                "-e mine",
                "--editable=.[dev]",
                ".",
                "../lib",
                "/opt/lib",
                "libs/mine",
                "C:\\lib",
                "mine-1.0-py3-none-any.whl",
                "mine[gpu] @ ./mine",
                "-e git+file:///home/ada/mine",
            ]
        ),
        ("numpy @ file:///croot/numpy_1708/work", "pip list --format=freeze"),
        ("--find-links wheels", "a folder on your machine"),
    ],
)
def test_requirements_that_need_other_files_are_refused_by_line(line, said):
    with pytest.raises(InputError, match=f"^Line 4 of it.*{said}"):
        requirements.parse(f"# Ours \\\nseeds \\\n  >=1\n{line}  # why\n", "it")


@pytest.mark.parametrize(
    "line",
    [
        "zope.interface[test] >= 5 ; python_version < '4' and platform_release != 'a/b'",
        "mine @ git+https://example.invalid/ada/mine@v1#subdirectory=lib",
        "git+ssh://git@example.invalid/ada/mine.git#egg=mine",
        "https://example.invalid/mine-1.0-py3-none-any.whl",
        "-f https://example.invalid/wheels.html",
        "--no-binary=mine",
    ],
)
def test_other_requirements_reach_uv_as_they_are(line):
    assert requirements.parse(f"{line} # why", "it").lines == [line]


def test_an_editable_repository_is_installed_plainly():
    address = "git+https://example.invalid/ada/mine@3f2a#egg=mine"
    assert requirements.parse(f"-e {address}", "it").lines == [address]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[project", "not valid TOML"),
        ("[tool.ruff]", r"needs a \[project\]"),
        ("project = 3", "must be a table"),
        ('[tool.poetry.dependencies]\npython = "^3.10"', "poetry export"),
        ('[project]\nname = "a"\ndynamic = ["dependencies"]', "are dynamic"),
        ('[project]\nname = "a"\ndependencies = "seeds"', "list of strings"),
        ('[project]\nname = "a"\ndependencies = ["b @ file:///b"]', "local path"),
        ('[project]\nname = "a"\n[tool.uv.sources]\nb = [{path = "../b"}]', "`b` from a local path"),
    ],
)
def test_a_pyproject_that_cannot_be_built_is_explained(text, said):
    with pytest.raises(InputError, match=said):
        pyproject.check(text)


@pytest.mark.parametrize(
    ("python", "requires", "fetched"),
    [
        (None, "", "3.12"),
        ("3.9", "", "3.9"),
        (None, "==3.10.*", "3.10"),
        (None, "~=3.9.2", "3.9"),
        (None, ">3.7, <=3.9.4", "3.9.4"),
    ],
)
def test_the_python_to_fetch_meets_what_is_asked(build, monkeypatch, python, requires, fetched):
    monkeypatch.setattr(interpreters, "_fetch", lambda _, version: version)
    assert interpreters.choose(replace(build, python=python), requires) == fetched


@pytest.mark.parametrize(
    ("python", "requires", "said"),
    [
        ("3.7", "", "3.8 or later"),
        ("pypy", "", "Give a version"),
        (None, "<3.8", "Widen it"),
        (None, "^3.10", "Write it like"),
        ("3.9", ">=3.10", "Change one of them"),
    ],
)
def test_a_python_that_cannot_be_had_is_refused(build, python, requires, said):
    with pytest.raises(InputError, match=said):
        interpreters.choose(replace(build, python=python), requires)


def test_a_runtime_that_lies_in_an_image_takes_no_extra_packages(build):
    with pytest.raises(InputError, match="lies in a container image"):
        overlay.build(build, ["seeds"])


def test_a_conda_file_keeps_its_channels_in_order_and_gains_python():
    file = conda.parse("channels: [ours, defaults, nodefaults]\ndependencies: [theirs::seeds>=1, pip: [a]]")
    assert file.channels == ["ours", "conda-forge", "theirs"]
    assert (file.specs, file.pip.lines) == (["theirs::seeds>=1", "python", "pip"], ["a"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: [", "not valid YAML"),
        ("numpy==2.1", "no list of `dependencies`"),
        ("dependencies: [{numpy: 2}]", "neither a package"),
        ("dependencies: ['git+https://example.invalid/a']", "is no conda package"),
        ("dependencies: [pip: [-r requirements.txt]]", "Line 1 of the `pip:` section"),
        ("dependencies: []\nchannels: conda-forge", "must be a list"),
        ("dependencies: []\nchannels: [./built]", "a folder on your machine"),
        ("dependencies: []\nvariables: [A=1]", "NAME: value"),
    ],
)
def test_a_conda_file_that_cannot_be_built_is_explained(text, said):
    with pytest.raises(InputError, match=said):
        conda.parse(text)


def test_what_activation_scripts_set_is_kept(build):
    settings = build.folder / "etc/conda"
    files = {
        "env_vars.d/a.json": json.dumps({"SHAPE": "round", "MODE": "slow"}),
        "activate.d/a.sh": 'export DATA="$CONDA_PREFIX/$MODE" PATH="$CONDA_PREFIX/jvm:$PATH"; false',
        "activate.d/b.sh": "[[ $DATA ]] && export LINES_2=$'a=1\\nb'",
        "activate.d/b.fish": "set -x FISH 1",
    }
    for name, text in files.items():
        (settings / name).parent.mkdir(parents=True, exist_ok=True)
        (settings / name).write_text(text)

    path, env = conda.activate(build, {"MODE": "fast"})
    assert path == [f"{build.folder}/jvm", f"{build.folder}/bin"]
    assert env == {
        **dict.fromkeys(["CONDA_PREFIX", "CONDA_DEFAULT_ENV"], str(build.folder)),
        **{"SHAPE": "round", "MODE": "fast", "DATA": f"{build.folder}/fast", "LINES_2": "a=1\nb"},
    }


@pytest.mark.parametrize(
    ("given", "apptainer", "enroot"),
    [
        ("python:3.12", "python:3.12", "python:3.12"),
        ("ada/mine", "ada/mine", "ada/mine"),
        ("docker.io/ada/mine", "docker.io/ada/mine", "ada/mine"),
        ("example.invalid/a/b:1", "example.invalid/a/b:1", "example.invalid#a/b:1"),
        ("example.invalid:5000#a/b", "example.invalid:5000/a/b", "example.invalid:5000#a/b"),
    ],
)
def test_an_images_address_is_written_as_each_runtime_wants(given, apptainer, enroot):
    written = [images.address_for(runtime, f"docker://{given}") for runtime in ("apptainer", "pyxis")]
    assert written == [f"docker://{apptainer}", f"docker://{enroot}"]


def test_enroot_is_called_as_it_documents(build, monkeypatch, capsys):
    enroot = build.scratch / "enroot"
    enroot.write_text('#!/bin/sh\necho "$@" >>calls; [ "$1" = import ] && echo hsqs >"$3"\n')
    enroot.chmod(0o755)
    monkeypatch.setenv("PATH", f"{build.scratch}:{os.defpath}")

    images.build(replace(build, container_runtime="pyxis"), "docker://example.invalid/a:1")
    imported, started = (build.scratch / "calls").read_text().splitlines()
    assert imported == f"import --output {build.folder}/image -- docker://example.invalid#a:1"
    assert started.startswith(f"start --env NVIDIA_VISIBLE_DEVICES=void {build.folder}/image sh -c ")
    assert "its python3 is not checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("runtime", "source", "said"),
    [
        ("apptainer", "{}/absent.sif", "does not exist on the cluster"),
        ("pyxis", "{}/lock", "runs squashfs images"),
        ("apptainer", "docker://example.invalid/a", "`apptainer` is not on the worker's PATH"),
    ],
)
def test_an_image_that_cannot_be_had_is_explained(build, monkeypatch, runtime, source, said):
    monkeypatch.setenv("PATH", str(build.scratch))
    with pytest.raises(InputError, match=said):
        images.build(replace(build, container_runtime=runtime), source.format(build.scratch))
