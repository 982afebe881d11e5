"""Building environments with the real uv and rattler, from made-up packages."""

import hashlib
import shutil
import sys
import threading
from pathlib import Path

import pytest

from builds import Site
from harness.packages import Index
from harness.web import Page


@pytest.fixture
def index():
    with Index() as index:
        for version in "1.0", "2.0", "3.0rc1":
            index.publish("seeds", version)
        index.publish("garden", "1.0", ["seeds"], command="grow")
        yield index


@pytest.fixture
def site(tmp_path, index):
    return Site(tmp_path, index)


def test_requirements_are_installed_with_their_commands_and_bytecode(site):
    log = site.build(requirements="\ufeff# Ours\r\ngarden  # it grows\r\nabsent; os_name == 'nt'\r\n")

    assert site.run("grow", "seeds") == "2.0"
    assert "==> Installed:\n    garden 1.0\n    seeds 2.0\n" in log and "Resolved 2 packages" in log
    assert list(site.environment.glob("lib/*/site-packages/garden/__pycache__/cli.*.pyc"))
    assert (site.environment / "bin/python").resolve() == Path(sys.executable).resolve()
    assert not (site.environment / ".build").exists()


def test_index_options_mean_what_they_do_to_pip(site, index):
    with Index() as own, Index() as extra:
        own.publish("seeds", "4.0b1")
        own.publish("seeds", "3.0")
        extra.publish("seeds", "0.1")
        extra.publish("garden", "5.0", ["seeds"])
        options = f"-i {own.url}/simple\n--extra-index-url={extra.url}/simple\n--pre\n--prefer-binary\n"
        site.build(requirements=f"{options}--trusted-host 127.0.0.1\n--only-binary :all:\ngarden")

    assert site.versions("garden", "seeds") == ["5.0", "4.0b1"] and not index.requests


def test_hashes_are_checked(site, index):
    right = hashlib.sha256(index.wheel("seeds", "1.0").body).hexdigest()
    locked = "seeds==1.0 \\\n    --hash=sha256:{}\n    # via garden\n"

    assert "not the one that its hash names" in site.refusal(requirements=locked.format("0" * 64))
    site.build(requirements=locked.format(right))
    assert site.versions("seeds") == ["1.0"]


@pytest.mark.parametrize(
    ("requirements", "said"),
    [
        ("gardn", ["Check the packages' names", "gardn was not found"]),
        ("# One\n\nseeds=1.0", ["Correct the line", "seeds=1.0"]),
        ("# One\n\n--bogus", ["Correct the line", "requirements.txt:3"]),
        ("-i {url}/closed\nseeds", ["refused the request", "401"]),
        ("seeds==1.0", ["Check the address", "404"]),
        ("garden\n-e .", ["Line 2 of the requirements is a local path"]),
    ],
)
def test_a_failure_names_its_cause_and_the_remedy(site, index, requirements, said):
    index.pages["/closed/seeds/"] = Page(status=401)
    index.wheel("seeds", "1.0").status = 404
    message = site.refusal(requirements=requirements.format(url=index.url))
    assert all(words in message for words in said), message


def test_a_pyproject_gives_its_dependencies_and_uvs_sources(site):
    with Index() as own:
        own.publish("seeds", "0.5")
        log = site.build(
            pyproject=f"""
            [project]
            name = "mine"
            dynamic = ["version"]
            readme = "README.md"
            requires-python = ">=3.9"
            dependencies = ["garden", "seeds"]
            optional-dependencies.docs = ["absent"]
            [build-system]
            requires = ["absent"]
            build-backend = "absent"
            [tool.uv]
            sources.seeds.index = "own"
            index = [{{name = "own", url = "{own.url}/simple", explicit = true}}]
            """
        )
    assert site.versions("garden", "seeds") == ["1.0", "0.5"] and "extras and groups: docs" in log


def test_another_python_comes_from_conda_forge_or_from_uv(site, index):
    project = '[project]\nname = "a"\nversion = "1"\nrequires-python = "<3.9"\ndependencies = ["garden"]'
    log = site.build(pyproject=project)

    assert site.run("python", "-c", "import sys, garden, tunery.job; print(sys.version[:4])") == "3.8."
    assert (site.environment / "bin/python").resolve().is_relative_to(site.environment)
    assert "uv could not fetch Python 3.8" in log

    version = site.run("python", "-V").split()[1]
    site.env["UV_PYTHON_DOWNLOADS_JSON_URL"] = index.publish_python(
        site.environment / "python/conda", version
    )
    del site.env["UV_PYTHON_INSTALL_MIRROR"]
    site.environment = site.environment.with_name("own-2")
    log = site.build(requirements="garden", python="3.8")

    assert site.run("python", "-V") == f"Python {version}" and site.run("grow", "seeds") == "2.0"
    assert (site.environment / "bin/python").resolve().is_relative_to(site.environment)
    assert "conda-forge" not in log


def test_a_conda_file_gives_packages_variables_and_a_pip_section(site):
    log = site.build(
        conda="""
        name: mine
        channels: [defaults, conda-forge]
        dependencies:
          - python=3.11.*
          - libzlib>=1.2.*
          - defaults::cuda-version=12.6=h*
          - pip:
              - garden
        variables: {RATE: 1.10, CONDA_OVERRIDE_CUDA: "12.6"}
        prefix: /home/ada/envs/mine
        """
    )

    assert site.run("grow", "seeds") == "2.0"
    assert site.run("sh", "-c", 'echo "$RATE $CONDA_PREFIX"') == f"1.10 {site.environment}"
    assert site.run("python", "-c", "import ssl, sys; print(sys.prefix)") == str(site.environment)
    assert "in place of `defaults`" in log and "__cuda=12.6" in log
    assert "\n    cuda-version 12.6 " in log and "\n    garden 1.0\n" in log


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [("cuda-version=12.6", "CONDA_OVERRIDE_CUDA"), ("libzlib=1.3.1=hmac_0", "--from-history")],
)
def test_conda_packages_that_cannot_be_had_are_explained(site, spec, remedy):
    site.env["CONDA_OVERRIDE_CUDA"] = "11.0"
    message = site.refusal(conda=f"dependencies: [{spec}]")
    assert "No set of conda packages" in message and remedy in message


@pytest.fixture
def runtime(site, index):
    """A built-in runtime in small, whose torch is a build that the index lacks."""
    with Index() as other:
        other.publish("torch", "2.0+cpu", command="torchrun")
        other.publish("garden", "1.0", ["seeds<2"], command="grow")
        other.publish("seeds", "1.0")
        site.build(requirements=f"-i {other.url}/simple\ntorch\ngarden")
    runtime, site.environment = site.environment, site.environment.with_name("own-2")
    site.task["runtime_python"] = str(runtime / "bin/python")
    for version in "1.0", "3.0":
        index.publish("torch", version)

    def contents():
        return {path: path.read_bytes() for path in runtime.rglob("*") if path.is_file()}

    before = contents()
    yield
    assert contents() == before


def test_extra_packages_add_only_what_is_new_or_differs(site, index, runtime):
    index.publish("trellis", "1.0", ["torch>=2", "seeds>=2"], command="climb")
    index.publish("trellis", "2.0", ["torch>=3"])
    log = site.build(extra_packages=["trellis", "torch"])

    assert site.versions("trellis", "seeds", "torch", "garden") == ["1.0", "2.0", "2.0+cpu", "1.0"]
    assert [site.run("torchrun", "trellis"), site.run("climb", "torch")] == ["1.0", "2.0+cpu"]
    own = {path.name for path in site.environment.glob("lib/*/site-packages/*.dist-info")}
    assert own == {"trellis-1.0.dist-info", "seeds-2.0.dist-info"}
    assert "seeds 2.0 takes the place of the runtime's 1.0" in log
    assert "Warning: The package `garden` requires `seeds<2`" in log


def test_extra_packages_never_bring_a_second_torch(site, index, runtime):
    index.publish("relic", "1.0", ["torch<2"])
    assert "must work with the runtime's torch 2.0+cpu" in site.refusal(extra_packages=["relic"])


def test_one_of_two_builders_builds(site, index):
    index.wheel("seeds", "2.0").gate = gate = threading.Event()
    with site.attempt(requirements="seeds") as first:
        first.until(lambda: index.requests)
        with site.attempt(requirements="seeds") as second:
            second.until(lambda: "Waiting for another job" in second.log())
            gate.set()
            first.wait("completed")
            second.wait("completed")
    assert "built by another job" in second.log() and "Installing" not in second.log()
    assert site.versions("seeds") == ["2.0"]


def test_a_killed_build_is_begun_afresh(site, index):
    index.wheel("seeds", "2.0").gate = gate = threading.Event()
    with site.attempt(requirements="seeds") as killed:
        killed.until(lambda: index.requests)
        killed.request("cancel")
        killed.wait("cancelled")
    gate.set()
    assert not (site.environment / ".complete").exists()
    (site.environment / "half-written").touch()

    site.build(requirements="seeds")
    assert site.versions("seeds") == ["2.0"] and not (site.environment / "half-written").exists()


@pytest.mark.parametrize("lost", ["garden/cli.py", "garden-1.0.dist-info/RECORD", "garden-1.0.dist-info/M*"])
def test_a_purge_of_uvs_cache_spoils_no_environment(site, lost):
    site.build(requirements="garden")
    shutil.rmtree(site.environment)
    purged = list(site.folder.glob(f"uv-cache/archive-*/*/{lost}"))
    assert purged
    for path in purged:
        path.unlink()

    site.build(requirements="garden")
    assert site.run("grow", "seeds") == "2.0"
