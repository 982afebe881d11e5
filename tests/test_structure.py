"""Which module imports which, and lists that are written in two languages."""

import ast
import graphlib
import json
import re
from pathlib import Path

from tunery.cli import flags
from tunery_runtime import recipes
from tunery_runtime.supervision.command import variables

ROOT = Path(__file__).parents[1]
SCHEMAS = json.loads((ROOT / "openapi/tunery.json").read_text())["components"]["schemas"]
MODULES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for package in (ROOT / "sdk/tunery", ROOT / "runtime/tunery_runtime")
    for file in package.rglob("*.py")
}


def imported_by(file):
    """Also inside functions, and for types alone."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)


def test_python_modules_have_no_import_cycle_and_jobs_no_client():
    imports = {name: set(imported_by(file)) & MODULES.keys() for name, file in MODULES.items()}
    graphlib.TopologicalSorter(imports).prepare()
    in_jobs = {name for name in MODULES if name.startswith(("tunery_runtime", "tunery.job"))}
    assert "tunery.job" in imports["tunery_runtime.train.loop"]
    assert set().union(*map(imports.get, in_jobs)) - in_jobs == set()


def test_the_service_reserves_the_variables_that_the_supervisor_sets():
    source = (ROOT / "service/src/jobs/commands/request.rs").read_text()
    listed = re.search(r"const RESERVED_VARIABLES.*?= \[(.*?)\]", source, re.S)[1]
    assert set(re.findall(r"\w+", listed)) == set(variables.TORCHRUN)


def test_the_runtime_and_the_command_line_know_every_method_and_layout():
    assert set(recipes.METHODS) == set(flags.METHODS.values()) == set(SCHEMAS["MethodType"]["enum"])
    assert set(flags.METHODS) == set(SCHEMAS["Layout"]["enum"])
