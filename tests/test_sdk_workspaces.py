"""Pushing and pulling folders."""

import shutil
import tarfile

import pytest

import tunery
from harness import flaky
from tunery._sync import contents

pytestmark = pytest.mark.usefixtures("own_home")
CONTENTS, MISSING = "POST .*/contents", "POST .*/missing"
FILES = {"train.py": "print(1)", "same.py": "print(1)", "empty": "", f"deep/{'é' * 90}/a b#?": "far"}


def write(root, files):
    """None removes a file."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).unlink() if text is None else (root / path).write_text(text)
    return root


def read(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def stored(sdk, tmp_path, id="latest"):
    with tarfile.open(sdk.workspaces.download_archive("code", tmp_path, id)) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


@pytest.fixture
def here(tmp_path):
    return write(tmp_path / "here", FILES)


@pytest.fixture
def there(sdk, here, tmp_path):
    """A second copy of the pushed folder."""
    sdk.workspaces.push("code", here)
    sdk.workspaces.pull("code", tmp_path / "there")
    return tmp_path / "there"


def publish(sdk, folder, files):
    return sdk.workspaces.push("code", write(folder, files))


def test_only_new_content_is_sent_and_snapshots_never_change(sdk, proxy, here, tmp_path):
    assert sdk.workspaces.diff("code", here) == tunery.Diff(sorted(FILES), [], [])
    for route in MISSING, CONTENTS, "POST .*/snapshots":
        proxy.spoil(route, flaky.lose_answer)
    first = sdk.workspaces.push("code", here)
    assert (first.snapshot.file_count, first.sent_files, first.sent_bytes) == (4, 3, 11)
    assert not sdk.workspaces.diff("code", here)
    assert sdk.workspaces.push("code", here) == tunery.Push(first.snapshot, 0, 0, [])

    write(here, {"train.py": "print(2)", "same.py": None, "renamed.py": "print(1)"})
    (here / "empty").chmod(0o755)
    assert sdk.workspaces.diff("code", here) == tunery.Diff(
        ["renamed.py"], ["empty", "train.py"], ["same.py"]
    )
    second = sdk.workspaces.push("code", here)
    assert (second.sent_files, second.sent_bytes) == (1, 8)
    assert (stored(sdk, tmp_path), stored(sdk, tmp_path, first.snapshot.id)) == (read(here), FILES)
    assert list(sdk.workspaces.snapshots("code")) == [second.snapshot, first.snapshot]
    assert sdk.workspaces.list().first() == sdk.workspaces.get("code")
    sdk.workspaces.delete_snapshot("code", second.snapshot.id)
    assert sdk.workspaces.snapshot("code") == first.snapshot
    assert sdk.workspaces.delete("code").deleted


def test_content_that_the_service_turns_out_to_lack_is_sent_after_all(sdk, proxy, here, tmp_path):
    proxy.spoil(MISSING, flaky.answer(200, {"sha256": []}))
    assert sdk.workspaces.push("code", here).sent_files == 3
    assert stored(sdk, tmp_path) == FILES


@pytest.mark.parametrize("batch_bytes", [4, 9, 1000])
def test_files_that_change_or_go_between_hashing_and_sending(
    sdk, proxy, here, tmp_path, monkeypatch, batch_bytes
):
    monkeypatch.setattr(contents, "BATCH_BYTES", batch_bytes)
    write(here, {"grows": "a log", "shrinks": "a long text", "goes": "temporary", "twin": "a log"})
    edits = {"train.py": "print(2)", "grows": "a log, and more", "shrinks": "a", "goes": None}
    proxy.spoil(MISSING, flaky.preceded_by(lambda: write(here, edits)))
    sdk.workspaces.push("code", here)
    sent, now = stored(sdk, tmp_path), read(here)
    # A file may be there as it was when it was hashed, but never as a mixture.
    assert sent.pop("train.py") in ("print(1)", now.pop("train.py"))
    assert sent.pop("grows") in ("a log", now.pop("grows"))
    assert sent == now
    sdk.workspaces.push("code", here)
    assert stored(sdk, tmp_path) == read(here)


def test_a_file_that_never_rests_is_sent_as_last_read_with_a_warning(sdk, tmp_path, monkeypatch):
    folder, copy = write(tmp_path / "busy", {"log": "0"}), shutil.copyfileobj

    def copy_and_append(source, target, size):
        copy(source, target, size)
        write(folder, {"log": (folder / "log").read_text() + "+"})

    with monkeypatch.context() as patched:
        patched.setattr(shutil, "copyfileobj", copy_and_append)
        assert "log keeps changing" in sdk.workspaces.push("code", folder).skipped[0]
    assert stored(sdk, tmp_path) == {"log": "0++"}


def test_a_pull_brings_the_other_sides_changes_and_keeps_this_sides(sdk, here, there):
    assert read(there) == FILES
    deep = list(FILES)[-1]
    (here / "train.py").chmod(0o755)
    publish(sdk, here, {"train.py": "theirs", "new/file": "new", deep: None, "empty": None})
    write(there, {"same.py": "mine", "empty": "filled", "notes": "mine"})
    (there / "train.py").chmod(0o600)
    pulled = sdk.workspaces.pull("code", there)
    assert (pulled.written, pulled.removed, pulled.kept) == (
        ["new/file", "train.py"],
        [deep],
        ["empty", "same.py"],
    )
    mine = {"same.py": "mine", "empty": "filled", "notes": "mine"}
    assert read(there) == {"train.py": "theirs", "new/file": "new", **mine}
    assert (there / "train.py").stat().st_mode & 0o777 == 0o700
    assert not (there / "deep").exists()


def test_a_conflict_touches_nothing_unless_forced(sdk, here, there, monkeypatch, tmp_path):
    publish(sdk, here, {"train.py": "theirs", "same.py": "theirs", "ignored": "theirs"})
    before = read(write(there, {"train.py": "mine", "ignored": "mine", ".gitignore": "ignored"}))
    with pytest.raises(tunery.LocalChanges) as caught:
        sdk.workspaces.pull("code", there)
    assert (caught.value.paths, read(there)) == (["ignored", "train.py"], before)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "lost"))
    with pytest.raises(tunery.LocalChanges, match=r"same\.py"):
        sdk.workspaces.pull("code", there)
    sdk.workspaces.pull("code", there, force=True)
    assert read(there) == read(here) | {".gitignore": "ignored"}


def test_files_whose_snapshot_was_deleted_count_as_local_work(sdk, here, there):
    sdk.workspaces.delete("code")
    publish(sdk, here, {"train.py": None})
    assert (sdk.workspaces.pull("code", there).removed, read(there)) == ([], FILES)


def test_a_pull_that_is_damaged_or_overtaken_by_an_edit_touches_nothing(sdk, proxy, here, there):
    publish(sdk, here, {"train.py": "theirs", "empty": None})
    for damage in lambda tar: tar.replace(b"theirs", b"THEIRS"), lambda tar: tar[:100]:
        proxy.spoil("GET .*/archive", flaky.altered(damage))
        with pytest.raises(tunery.TransferFailed):
            sdk.workspaces.pull("code", there)
    proxy.spoil(
        "GET .*/archive", flaky.cut_after(600), flaky.preceded_by(lambda: write(there, {"train.py": "now"}))
    )
    with pytest.raises(tunery.LocalChanges):
        sdk.workspaces.pull("code", there)
    assert read(there) == FILES | {"train.py": "now"}


def test_files_and_folders_trade_places_but_take_no_local_file_with_them(sdk, here, there):
    shutil.rmtree(here / "deep")
    publish(sdk, here, {"train.py": None, "train.py/main": "inside", "deep": "a file"})
    write(there, {"deep/mine": "mine"})
    with pytest.raises(tunery.WorkspaceError, match="deep/mine is in the way"):
        sdk.workspaces.pull("code", there, force=True)
    sdk.workspaces.pull("code", write(there, {"deep/mine": None}))
    assert read(there) == read(here)


def test_a_pull_never_writes_or_removes_through_a_link(sdk, here, tmp_path):
    outside = write(tmp_path / "outside", {"file": "outside"})
    write(here, {"real/a": "a"})
    for link, target in {"alias": "real", "file": outside / "file", "out": outside}.items():
        (here / link).symlink_to(target)
    assert sdk.workspaces.push("code", here).skipped == [
        "out was left out: it is a link to a folder outside."
    ]
    sdk.workspaces.pull("code", there := tmp_path / "there")

    publish(sdk, there, {"real/a": "new", "alias/a": "new"})
    assert sdk.workspaces.pull("code", here).written == ["real/a"]
    publish(sdk, there, {"alias/a": None, "file": "theirs"})
    with pytest.raises(tunery.LocalChanges, match="to file"):
        sdk.workspaces.pull("code", here)
    assert sdk.workspaces.pull("code", here, force=True).kept == ["alias/a"]
    publish(sdk, there, {"out/file": "theirs"})
    with pytest.raises(tunery.TransferFailed, match="outside"):
        sdk.workspaces.pull("code", here, force=True)
    assert (read(outside), read(here / "real")) == ({"file": "outside"}, {"a": "new"})


def test_a_file_that_is_a_link_outlives_the_removal_of_its_target(sdk, tmp_path):
    here = write(tmp_path / "linked", {"old": "content"})
    (here / "new").symlink_to("old")
    sdk.workspaces.push("code", here)
    sdk.workspaces.push("code", write(tmp_path / "moved", {"new": "content"}))
    sdk.workspaces.pull("code", here)
    assert read(here) == {"new": "content"}


def test_nothing_is_pulled_into_git(sdk, client, there):
    files = [{**sdk.workspaces.files("code")[0], "path": ".git/config"}]
    client.post("/v1/workspaces/code/snapshots", files=files)
    with pytest.raises(tunery.WorkspaceError, match=r"\.git"):
        sdk.workspaces.pull("code", there, force=True)
    assert read(there) == FILES


@pytest.mark.parametrize("name", ["my project (é)", ".hidden", "语言", "x" * 100])
def test_any_folder_has_a_name_and_may_be_empty(sdk, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    assert sdk.workspaces.push(tunery.workspace_name(folder), folder).snapshot.file_count == 0
