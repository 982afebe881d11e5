"""Environments from a `requirements.txt`, read as pip would read it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tunery_runtime.environments import interpreters, wheels
from tunery_runtime.environments.build import Activation, Build, say
from tunery_runtime.task import InputError

_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_LOCAL = re.compile(
    r"""([\w.\[\], -]+@\s*)?(
        [./~] | [A-Za-z]:\\ | (\w+\+)?file: | [\w.-]+[/\\] | [\w.+-]+\.(whl|zip|tar\.gz)(\s|;|\[|$)
    )""",
    re.VERBOSE,
)
_WITHOUT_EFFECT = {"--prefer-binary", "--use-feature", "--no-cache-dir", "--upgrade", "-U"}


@dataclass
class Requirements:
    """The file for uv, and what uv takes only from its command line or variables."""

    lines: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def refuse_local(requirement: str, where: str) -> None:
    if not _LOCAL.match(requirement):
        return
    remedy = (
        "If `pip freeze` wrote it, use `pip list --format=freeze` instead."
        if re.search(r"@\s*file:", requirement)
        else "Remove it: the job's own code arrives with the job, and runs from its folder."
    )
    raise InputError(
        f"{where} is a local path, `{requirement}`, but an environment is built from its text alone. "
        f"{remedy} Other packages need a name or a URL."
    )


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line's number and content, with continuations joined and comments removed."""
    start, joined = 0, ""
    for number, line in enumerate([*text.removeprefix("\ufeff").splitlines(), ""], 1):
        start = start or number
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1]
            continue
        if content := re.sub(r"(^|\s)#.*", "", joined + line).strip():
            yield start, content
        start, joined = 0, ""


def parse(text: str, source: str) -> Requirements:
    parsed = Requirements()
    for number, line in _logical_lines(text):
        # Blank lines keep the numbers in uv's messages right.
        parsed.lines += [""] * (number - 1 - len(parsed.lines))
        parsed.lines.append(_for_uv(line, f"Line {number} of {source}", parsed))
    return parsed


def _for_uv(line: str, where: str, parsed: Requirements) -> str:
    option, value = found.groups() if (found := _OPTION.fullmatch(line)) else (line.split()[0], line)
    value = value.strip("\"'") if found else value
    match option:
        case "-r" | "--requirement" | "-c" | "--constraint":
            raise InputError(
                f"{where}, `{line}`, names another file, but an environment is built from its text alone. "
                "Put that file's lines in its place, or flatten both with `uv pip compile`."
            )
        case "-e" | "--editable":
            refuse_local(value if "://" in value or _LOCAL.match(value) else f"./{value}", where)
            return value
        case "-f" | "--find-links" if not re.match(r"https?://|/|file:///", value):
            raise InputError(f"{where}, `{line}`, names a folder on your machine. Give a URL instead.")
        case "-i" | "--index-url":
            # In the file, it would lose to the site's mirror.
            parsed.env["UV_DEFAULT_INDEX"] = value
        case "--extra-index-url":
            # uv would stop at the first index that has a name, and PyTorch's has old copies of many.
            parsed.env["UV_INDEX_STRATEGY"] = "unsafe-best-match"
            return line
        case "--pre":
            parsed.env["UV_PRERELEASE"] = "allow"
        case "--require-hashes":
            parsed.env["UV_REQUIRE_HASHES"] = "1"
        case "--trusted-host":
            parsed.arguments.append(f"--allow-insecure-host={value}")
        case "--no-deps":
            parsed.arguments += [] if option in parsed.arguments else [option]
        case _ if option in _WITHOUT_EFFECT:
            say(f"{where}: ignoring `{line}`.")
        case _:
            refuse_local(line, where)
            return line
    return ""


def install(
    build: Build,
    wanted: Requirements,
    env: Mapping[str, str] | None = None,
    remedies: Mapping[str, str] | None = None,
) -> None:
    (build.scratch / "requirements.txt").write_text("\n".join([*wanted.lines, ""]), encoding="utf-8")
    wheels.install(
        build, ["-r", "requirements.txt", *wanted.arguments], {**(env or {}), **wanted.env}, remedies
    )


def build(build: Build, text: str) -> Activation:
    wanted = parse(text, "the requirements")
    interpreters.make_venv(build, interpreters.choose(build))
    install(build, wanted)
    return wheels.finish_venv(build)
