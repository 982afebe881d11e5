"""Which files a snapshot holds, and when their hashes are trusted."""

import hashlib
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

import tunery
from tunery._sync import tree, walk
from tunery._sync.walk import Walk

NAMES = [
    "a",
    "b",
    "ab",
    "a.py",
    "b.txt",
    "A",
    ".a",
    "a b",
    "a ",
    "#a",
    "!a",
    "[a]",
    "a*",
    "é",
    "a-b",
    "a\\b",
    "1",
]
PIECES = [
    *NAMES,
    "a",
    "b",
    "*",
    "*",
    "*",
    "**",
    "**",
    "***",
    "?",
    "??",
    "*.py",
    "a*",
    "*b",
    "a**b",
    "*.*",
    ".",
]
PIECES += [
    "[ab]",
    "[!a]",
    "[^a]*",
    "[a-c]*",
    "[c-a]",
    "[]a]",
    "[a-]*",
    "[[:digit:]]",
    "[[:x:]]",
    "[[:a]*",
    "[a",
]
PIECES += [
    "a[/]b",
    "a[!b]b",
    "\\#a",
    "\\!a",
    "a\\ ",
    "a\\*",
    "\\[a]",
    "a\\\\b",
    "a\\",
    "[é]?",
    "[\\]a]",
    "[A-\\]]*",
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def make(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def found(root):
    return sorted(Walk(root).files)


def git(folder, *arguments):
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=alone).decode()


def found_by_git(folder):
    return sorted(git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1])


def random_rules(rng):
    def line():
        start, end = rng.choice(["", "", "", "!", "!", "/", "!/"]), rng.choice(["", "", "", "/", " ", "/ "])
        return start + "/".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 2, 3]))) + end

    return rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(
        line() for _ in range(rng.randint(1, 8))
    )


def grow(folder, rng, depth):
    folder.mkdir()
    for name in rng.sample(NAMES, 6) if depth else []:
        grow(folder / name, rng, depth - 1) if rng.random() < 0.45 else (folder / name).touch()


@pytest.mark.parametrize("seed", range(int(os.environ.get("IGNORE_SEEDS", 3))))
def test_ignore_files_are_read_as_git_reads_them(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "repository"
    grow(root, rng, 4)
    folders = [root, *sorted(path for path in root.rglob("*") if path.is_dir())]
    git(root, "init", "--quiet")
    (root / ".git/info").mkdir(exist_ok=True)
    outcomes = set()
    for _ in range(40):
        files = {root / ".git/info/exclude", *(one / ".gitignore" for one in [root, *rng.sample(folders, 8)])}
        rules = {file: random_rules(rng) for file in sorted(files)}
        make(root, rules)
        expected = found_by_git(root)
        assert found(root) == expected, rules
        if expected and (inner := (root / rng.choice(expected)).parent) != root:
            assert found(inner) == found_by_git(inner), (inner, rules)
        outcomes.add(len(expected))
        for file in files:
            file.unlink()
    assert len(outcomes) > 10


def test_what_is_left_out_by_default_and_how_tuneryignore_overrules_the_rest(tmp_path):
    left_out = [".git/config", "sub/.git", "any/pyvenv.cfg", "conda/conda-meta/x", "sub/__pycache__/a.pyc"]
    others = ["outputs/model", "sub/outputs/a", "env/code.py", "data.bin", "notes.md"]
    make(tmp_path, dict.fromkeys(left_out + others, "") | {".gitignore": "*.bin\n!*/\n.*ignore"})
    assert found(tmp_path) == ["env/code.py", "notes.md", "sub/outputs/a"]
    make(tmp_path, {".tuneryignore": "!data.bin\n*.md\n!/outputs/\n!.git", "sub/.tuneryignore": "a"})
    assert found(tmp_path) == ["data.bin", "env/code.py", "outputs/model"]


def test_a_folder_that_its_repository_ignores_is_not_bound_by_it(tmp_path):
    make(tmp_path, {".git/HEAD": "", ".gitignore": "*", "project/train.py": ""})
    assert found(tmp_path / "project") == ["train.py"]


def test_links_and_what_cannot_be_sent(tmp_path):
    root = tmp_path / "code"
    make(
        tmp_path, dict.fromkeys(["outside/file", "code/a/x", "code/b/y", "code/new\nline", "code/\udcff"], "")
    )
    links = {"file": "../outside/file", "out": "../outside", "a/b": "../b", "b/a": "../a", "a/up": ".."}
    for link, target in (links | {"broken": "nothing", "loop": "loop"}).items():
        (root / link).symlink_to(target)
    os.mkfifo(root / "pipe")
    walked = Walk(root)
    assert sorted(walked.files) == ["a/b/a/x", "a/b/y", "a/x", "b/a/b/y", "b/a/x", "b/y", "file"]
    named = {sentence.partition(" was left out")[0] for sentence in walked.skipped}
    assert {"out", "a/up", "a/b/a/b", "broken", "loop", "pipe", r"'new\nline'", r"'\udcff'"} <= named


def test_too_many_files_are_refused_with_the_place(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MOST_FILES", 3)
    make(tmp_path, {f"images/{number}": "" for number in range(4)})
    with pytest.raises(tunery.WorkspaceError, match=r"images/.*\.tuneryignore"):
        Walk(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    paths, measure = [], tree.measure
    monkeypatch.setattr(tree, "measure", lambda path: paths.append(Path(path).name) or measure(path))
    return paths


def hash_of(root, path):
    return tree.read_tree(root, False)[0][path].sha256


def test_only_changed_files_are_read_again_even_if_size_and_mtime_are_put_back(tmp_path, monkeypatch, reads):
    make(tmp_path, {"a": "one", "b": "two"})
    before = (tmp_path / "a").stat()
    monkeypatch.setattr(tree, "SETTLED_NANOSECONDS", 0)
    hash_of(tmp_path, "a")
    reads.clear()
    assert (hash_of(tmp_path, "a"), reads) == (hashlib.sha256(b"one").hexdigest(), [])
    while (tmp_path / "a").stat().st_ctime_ns == before.st_ctime_ns:
        make(tmp_path, {"a": "uno"})
        os.utime(tmp_path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (hash_of(tmp_path, "a"), reads) == (hashlib.sha256(b"uno").hexdigest(), ["a"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_an_edit_within_the_clocks_tick_is_seen(tmp_path, monkeypatch):
    make(tmp_path, {"a": "one"})
    written = (tmp_path / "a").stat().st_ctime_ns
    monkeypatch.setattr(tree, "stamp", lambda found: "the same to the second")
    monkeypatch.setattr(time, "time_ns", lambda: written + 10**9)
    hash_of(tmp_path, "a")
    make(tmp_path, {"a": "uno"})
    monkeypatch.setattr(time, "time_ns", lambda: written + 10**12)
    assert hash_of(tmp_path, "a") == hashlib.sha256(b"uno").hexdigest()


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    make(tmp_path, {"a": "one"})
    monkeypatch.setattr(tree, "SETTLED_NANOSECONDS", 0)
    right = hash_of(tmp_path, "a")
    [cache] = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")
    cache.write_bytes(cache.read_bytes()[:-9])
    assert hash_of(tmp_path, "a") == right
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert hash_of(tmp_path, "a") == right
