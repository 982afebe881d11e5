"""Every name that a program or a configuration may rely on, apart from those of the HTTP API."""

import argparse
import inspect
import re
from pathlib import Path

import tunery
from harness import tuneryd
from tunery import job
from tunery.cli import parser


def public_names():
    with tunery.Client("http://127.0.0.1", "unused") as client:
        resources = {f"Client.{name}": type(value) for name, value in _public(vars(client)) if name != "url"}
    exported = {
        name: getattr(tunery, name) for name in dir(tunery) if name[0].isupper() and not name.isupper()
    }
    in_jobs = {f"job.{name}": getattr(job, name) for name in job.__all__}
    return {
        *(name for path, value in (resources | exported | in_jobs).items() for name in _python(path, value)),
        *_command_line(parser.build(), "tunery"),
        *_server(),
        *_profile_keys(),
    }


def _public(members):
    return [(name, value) for name, value in members.items() if not name.startswith("_")]


def _python(path, value):
    yield f"python: {path}"
    if inspect.isclass(value):
        for owner in value.__mro__:
            if owner.__module__.startswith("tunery"):
                yield from _parameters(path, vars(owner).get("__init__"))
                for name, member in _public(vars(owner)):
                    yield from _python(f"{path}.{name}", member)
    else:
        yield from _parameters(path, value)


def _parameters(path, function):
    """One that can be given by position must also keep its place."""
    if not inspect.isfunction(function):
        return
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            name = f"python: {path}({each.name})"
            yield name if each.kind is each.KEYWORD_ONLY else f"{name} at {place}"
            if each.default is not each.empty:
                yield f"{name} is optional"


def _command_line(command, path):
    yield path
    for action in command._actions:
        yield from (f"{path} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                yield from _command_line(below, f"{path} {name}")


def _server():
    for command, text in tuneryd.help_pages().items():
        path = " ".join(["tuneryd", *command])
        yield path
        yield from (f"{path} {flag}" for flag in re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.M))
        yield from (f"{path} ${variable}" for variable in re.findall(r"\[env: (\w+)", text))


def _profile_keys():
    """The fields of the structs that a profile is read into."""
    for file in (Path(__file__).parents[2] / "worker/src/profile").glob("*.rs"):
        for fields in re.findall(r"deny_unknown_fields.*?\{(.*?)^\}", file.read_text(), re.S | re.M):
            yield from (f"profile: {key}" for key in re.findall(r"^ +(?:pub\S* )?(\w+):", fields, re.M))
