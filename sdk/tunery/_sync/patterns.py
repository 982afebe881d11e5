"""One ignore file, read as git reads it. The pathspec package differs from git in brackets and escapes."""

from __future__ import annotations

import os
import re
import string

CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": string.printable[:94],
    "lower": string.ascii_lowercase,
    "print": string.printable[:95],
    "punct": string.punctuation,
    "space": " \t\n\r",
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
STARS = re.compile(r"\*+")
NAMED_CLASS = re.compile(r"\[:([^]]*):]")


def as_bytes(text: str) -> str:
    """Git matches bytes, so each becomes a character."""
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


class Patterns:
    """All lines are tried in two searches, one of the name and one of the path. The last line wins."""

    def __init__(self, content: bytes) -> None:
        text = content[3:] if content.startswith(b"\xef\xbb\xbf") else content
        self._ignores: list[bool] = []
        found: dict[tuple[bool, bool], list[tuple[int, str]]] = {}
        for line in text.decode("latin-1").split("\n"):
            pattern = _trim(line[:-1] if line.endswith("\r") else line)
            negated, folders_only = pattern.startswith("!"), pattern.endswith("/")
            pattern = pattern[negated : len(pattern) - folders_only]
            regex = _translate(pattern[1:] if pattern.startswith("/") else pattern)
            if regex and not line.startswith("#"):
                for is_folder in (True,) if folders_only else (True, False):
                    found.setdefault((is_folder, "/" in pattern), []).insert(0, (len(self._ignores), regex))
                self._ignores.append(not negated)
        self._searches: dict[bool, list[tuple[bool, re.Pattern[str], list[int]]]] = {True: [], False: []}
        for (is_folder, whole_path), lines in found.items():
            # An empty group at each one's end tells which matched, and costs the others nothing.
            search = re.compile("|".join(f"{regex}\\Z()" for _, regex in lines), re.DOTALL)
            self._searches[is_folder].append((whole_path, search, [-1, *(number for number, _ in lines)]))

    def ignores(self, path: str, name: str, is_folder: bool) -> bool | None:
        """None if no line matches. Both `path`, from this file's folder, and `name` are `as_bytes`."""
        last = -1
        for whole_path, search, numbers in self._searches[is_folder]:
            if match := search.match(path if whole_path else name):
                last = max(last, numbers[match.lastindex or 0])
        return None if last < 0 else self._ignores[last]


def _trim(line: str) -> str:
    """Spaces at the end count only after a backslash."""
    bare = line.rstrip(" ")
    escapes_a_space = (len(bare) - len(bare.rstrip("\\"))) % 2
    return line[: len(bare) + escapes_a_space]


def _translate(pattern: str) -> str | None:
    """None for a malformed pattern, which matches nothing."""
    regex, at = "", 0
    while at < len(pattern):
        piece: str | None
        if stars := STARS.match(pattern, at):
            after = pattern[stars.end() : stars.end() + 1]
            deep = len(stars[0]) > 1 and pattern[at - 1 : at] in ("", "/") and after in ("", "/")
            piece = "[^/]*" if not deep else "(?:.*/)?" if after else ".*"
            at = stars.end() + (len(after) if deep else 0)
        elif pattern[at] == "[":
            piece, at = _bracket(pattern, at + 1)
        elif pattern[at] == "?":
            piece, at = "[^/]", at + 1
        else:
            character, at = _literal(pattern, at)
            piece = re.escape(character)
        if not piece:
            return None
        regex += piece
    return regex


def _literal(pattern: str, at: int) -> tuple[str, int]:
    at += pattern[at] == "\\"
    return pattern[at : at + 1], at + 1


def _bracket(pattern: str, at: int) -> tuple[str | None, int]:
    negated = pattern[at : at + 1] in ("!", "^")
    first = at = at + negated
    members, previous = "", ""
    while at < len(pattern):
        if pattern[at] == "]" and at > first:
            return f"(?!/)[{'^' * negated}{re.escape(members)}]", at + 1
        if named := NAMED_CLASS.match(pattern, at):
            if named[1] not in CLASSES:
                break
            members, previous, at = members + CLASSES[named[1]], "", named.end()
        elif pattern[at] == "-" and previous and pattern[at + 1 : at + 2] not in ("", "]"):
            last, at = _literal(pattern, at + 1)
            members, previous = members + "".join(map(chr, range(ord(previous), ord(last or "\0") + 1))), ""
        else:
            previous, at = _literal(pattern, at)
            members += previous
    return None, at
