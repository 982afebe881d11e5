"""The commands and their flags. Each names its function, which is imported only when it runs."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from tunery.cli import flags
from tunery.cli.errors import Problem

EXAMPLES = """\
examples:
  tunery tune data.csv --model HuggingFaceTB/SmolLM2-135M-Instruct
  tunery run --nodes 2 --gpus-per-node 8 -- python bert.py -c large.yml
  tunery watch last

Every command takes --json and --help."""
JOB = "a job's id or the end of it, its name, or 'last'"


class Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)
        # argparse measures the commands' names without their indent, and so breaks the longest ones' lines.
        self._action_max_length = len("    completion")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break a script when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=Formatter, **options)

    def error(self, message: str) -> NoReturn:
        if wrong := re.match(r"argument COMMAND: invalid choice: '(.*)' \(choose from (.*)\)", message):
            message = (
                f"There is no command `{wrong[1]}`{_likeliest(wrong[1], re.findall('[a-z]+', wrong[2]))}"
            )
        raise Problem(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def refuse(self, word: str) -> NoReturn:
        known = [flag for action in self._actions for flag in action.option_strings]
        self.error(f"`{self.prog}` does not take `{word}`{_likeliest(word.partition('=')[0], known)}")


def _likeliest(word: str, known: list[str]) -> str:
    from difflib import get_close_matches

    return "".join(f"; the nearest is `{match}`" for match in get_close_matches(word, known, 1))


class Commands:
    def __init__(self, parser: Parser) -> None:
        parser.set_defaults(parser=parser)
        self._commands = parser.add_subparsers(title="commands", metavar="COMMAND", parser_class=Parser)

    def add(self, name: str, function: str | None, summary: str) -> Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        parser: Parser = self._commands.add_parser(name, help=summary, description=description)
        parser.set_defaults(function=function, parser=parser)
        _add_json(parser, argparse.SUPPRESS)
        return parser

    def group(self, name: str, summary: str) -> Commands:
        return Commands(self.add(name, None, summary))


def build() -> Parser:
    parser = Parser(prog="tunery", description="Fine-tune models and run code on a cluster.", epilog=EXAMPLES)
    parser.set_defaults(function=None)
    _add_json(parser, False)
    parser.add_argument(
        "--version", dest="function", action="store_const", const="about:version", help="print the version"
    )
    commands = Commands(parser)

    login = commands.add("login", "login:login", "save the service's address and your key")
    login.add_argument("url", nargs="?", metavar="URL")
    login.add_argument("--key-stdin", action="store_true", help="read the key from standard input")
    commands.add("logout", "login:logout", "forget them")
    _add_data(commands.group("data", "upload datasets, and see how they were read"))
    flags.add_tune(commands.add("tune", "tune:tune", "fine-tune a model on a file or folder"))
    flags.add_run(commands.add("run", "run:run", "run your own code"))
    _add_jobs(commands)
    _add_models(commands)
    commands.add("clusters", "overviews:clusters", "list the clusters, and how busy they are")
    _add_usage(commands.add("usage", "overviews:usage", "show what the project has used"))
    _add_workspace(commands.group("workspace", "keep snapshots of your code"))
    _add_env(commands.group("env", "define Python environments"))
    _add_secrets(commands.group("secrets", "store tokens for jobs"))
    completion = commands.add("completion", "about:completion", "print a shell's completion script")
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    return parser


def _add_json(parser: Parser, default: object) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="print the result as JSON")


def _add_limit(parser: Parser) -> None:
    parser.add_argument("--limit", type=flags.positive, metavar="N", help="the newest N; default: 20")


def _add_data(commands: Commands) -> None:
    upload = commands.add("upload", "data:upload", "upload a file or folder, and show its report")
    upload.add_argument("path", metavar="PATH")
    flags.add_mapping(upload)
    commands.add("report", "data:report", "show how a file was read").add_argument("file", metavar="FILE")
    mapping = commands.add("map", "data:map_file", "read a file another way, which gives a new id")
    mapping.add_argument("file", metavar="FILE")
    flags.add_mapping(mapping)
    _add_limit(commands.add("list", "data:list_files", "list the project's files"))
    commands.add("delete", "data:delete", "delete a file").add_argument("file", metavar="FILE")


def _add_jobs(commands: Commands) -> None:
    def about_a_job(name: str, function: str, summary: str, nargs: str | None = None) -> Parser:
        parser = commands.add(name, function, summary)
        options: dict[str, Any] = {"nargs": nargs, "metavar": "JOB", "help": JOB}
        vars(parser.add_argument("job", **options))["completer"] = _complete_job
        return parser

    jobs = about_a_job("jobs", "jobs:jobs", "list jobs, or show one", "?")
    statuses = ("validating_files", "queued", "running", "paused", "succeeded", "failed", "cancelled")
    jobs.add_argument("--status", choices=statuses, metavar="STATUS", help=", ".join(statuses))
    jobs.add_argument("--experiment", metavar="NAME")
    jobs.add_argument("--kind", choices=("fine_tune", "command"))
    _add_limit(jobs)
    flags.add_ranking(jobs)

    about_a_job("watch", "watch:watch", "show a job's progress and loss curve until it ends")
    logs = about_a_job("logs", "logs:logs", "print a job's output")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    logs.add_argument("--attempt", type=flags.positive, metavar="N")
    logs.add_argument("--node", type=int, metavar="N", help="counting from 0")
    about_a_job("pause", "jobs:pause", "have a job save and free its nodes")
    flags.add_compute(about_a_job("resume", "jobs:resume", "queue a paused job again"))
    about_a_job("cancel", "jobs:cancel", "end jobs for good", "+")
    download = about_a_job("download", "download:download", "fetch a job's model, outputs and logs")
    download.add_argument("paths", nargs="*", metavar="PATH", help="only these files or folders of it")
    download.add_argument("-o", "--to", metavar="FOLDER", help="default: a folder named by the job's id")
    download.add_argument("--list", action="store_true", help="only list them")


def _add_models(commands: Commands) -> None:
    commands.add("models", "overviews:models", "list the project's models")
    add = commands.add("chat", "chat:chat", "talk to a model").add_argument
    add("model", metavar="MODEL", help="a model, a fine-tune's id, or 'last'")
    add("message", nargs="?", metavar="MESSAGE", help="default: standard input, or a conversation")
    add("--system", metavar="TEXT")
    add("--temperature", type=flags.amount, metavar="T")
    add("--max-tokens", type=flags.positive, metavar="N")


def _add_usage(parser: Parser) -> None:
    add = parser.add_argument
    add("--by", default="day", metavar="KEYS", help="any of day,project,user,cluster,model; default: day")
    add("--since", dest="start_date", metavar="YYYY-MM-DD", help="default: the first of this month, in UTC")
    add("--until", dest="end_date", metavar="YYYY-MM-DD", help="the last day that counts")
    for name in ("project", "user", "cluster", "model"):
        add(f"--{name}", metavar="NAME", help=f"only this {name}'s")


def _add_workspace(commands: Commands) -> None:
    push = commands.add("push", "workspace:push", "snapshot a folder, sending only what changed")
    diff = commands.add("diff", "workspace:diff", "show what a push would change")
    for parser in (push, diff):
        parser.add_argument("folder", nargs="?", metavar="FOLDER", help="default: this folder")
        parser.add_argument("--name", metavar="WORKSPACE", help="default: the folder's name")
    pull = commands.add("pull", "workspace:pull", "write a snapshot's files into a folder")
    pull.add_argument("name", nargs="?", metavar="WORKSPACE", help="default: the folder's name")
    pull.add_argument("-o", "--to", default=".", metavar="FOLDER", help="default: this folder")
    pull.add_argument("--force", action="store_true", help="overwrite files that differ")
    for parser in (pull, diff):
        parser.add_argument("--snapshot", default="latest", metavar="ID", help="default: the newest")
    listing = commands.add("list", "workspace:list_workspaces", "list workspaces, or one's snapshots")
    listing.add_argument("name", nargs="?", metavar="WORKSPACE")


def _add_env(commands: Commands) -> None:
    def named(name: str, summary: str) -> Parser:
        parser = commands.add(name, f"environments:{name}", summary)
        parser.add_argument("name", metavar="NAME")
        return parser

    create = named("create", "define an environment, or its next version")
    sources = "requirements.txt, pyproject.toml, environment.yml, docker://IMAGE or image:/PATH"
    create.add_argument("source", nargs="?", metavar="SOURCE", help=sources)
    flags.add_environment(create)
    commands.add("list", "environments:list_environments", "list every version")
    named("show", "show a definition and its builds").add_argument(
        "--log", action="store_true", help="also the builds' logs"
    )
    named("build", "build one on a cluster, ahead of any job").add_argument("--cluster", metavar="NAME")
    named("delete", "delete NAME@VERSION, or all versions of NAME")


def _add_secrets(commands: Commands) -> None:
    setting = commands.add("set", "secrets:set_secret", "store a value from standard input or a prompt")
    setting.add_argument("name", metavar="NAME")
    setting.add_argument("--host", action="append", help="send it only to this host, and never into a job")
    commands.add("list", "secrets:list_secrets", "list their names")
    commands.add("delete", "secrets:delete", "delete one").add_argument("name", metavar="NAME")


def _complete_job(**_: object) -> list[str]:
    from tunery.cli.service import job_words

    return job_words()
