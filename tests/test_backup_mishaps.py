"""Backups and restores that are raced, repeated, cut off, damaged or aimed at the wrong place."""

import hashlib
import json
import random
import shutil
from types import SimpleNamespace

import pytest

from harness.backups import BUSY_JANITOR, Place, content, fails, keep, succeeds
from harness.waiting import until

# The largest is written in parts.
CONTENTS = [b"one", b"two", random.Random(1).randbytes(6 << 20)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("saved")
    source = Place(folder, postgres)
    with source.serving() as client:
        files = [keep(client, data) for data in CONTENTS]
    source.admin("backup", folder / "backup")
    return SimpleNamespace(source=source, path=folder / "backup", key=client.key, files=files)


@pytest.fixture
def backup(saved, tmp_path):
    """A copy, to spoil."""
    return shutil.copytree(saved.path, tmp_path / "backup")


def holding(folder, data):
    [path] = (path for path in folder.glob("objects/projects/*/*") if path.read_bytes() == data)
    return path


def test_what_is_deleted_during_a_backup_is_in_it_and_leaves_with_the_next(tmp_path, postgres):
    source, target, backup = Place(tmp_path, postgres), Place(tmp_path, postgres), tmp_path / "backup"
    with source.serving(**BUSY_JANITOR) as client:
        doomed, lasting = keep(client, b"doomed"), keep(client, b"lasting")
        with source.held_at("CREATE INDEX", "backup", backup) as process:
            assert "another backup" in source.refusal("admin", "backup", backup)
            assert "never finished" in fails("admin", "verify-backup", backup)
            client.openai.files.delete(doomed)
            keep(client, b"too late")
            source.age()
            until(lambda: source.sql("SELECT count(*) FROM garbage WHERE due_at < now()") == "1")
            source.await_janitor()
        assert process.returncode == 0
        until(lambda: len(source.stored()) == 2)
        target.admin("restore", backup, "--as", "copy")

        copied = holding(backup, b"lasting").stat()
        assert "Objects copied: 1." in source.admin("backup", backup)
        assert holding(backup, b"lasting").stat().st_mtime_ns == copied.st_mtime_ns
        assert {path.read_bytes() for path in backup.glob("objects/projects/*/*")} == {
            b"lasting",
            b"too late",
        }
        assert {path.parent.name for path in backup.glob("*/*.tsv")} == {"database-b"}
    with target.serving(client.key) as restored:
        kept = {file.id: content(restored, file.id) for file in restored.openai.files.list()}
        assert kept == {doomed: b"doomed", lasting: b"lasting"}


def test_a_backup_that_is_killed_leaves_the_last_one_whole(saved, backup):
    before = succeeds("admin", "verify-backup", backup)
    with saved.source.held_at("CREATE INDEX", "backup", backup) as process:
        process.kill()
    assert succeeds("admin", "verify-backup", backup) == before
    assert "Objects copied: 0." in saved.source.admin("backup", backup)


def test_any_damage_is_refused_by_name(backup):
    files = ["manifest.json", "database-a/files.tsv", "database-a/objects-0.json", holding(backup, b"two")]
    for path in (backup / name for name in files):
        whole, middle = path.read_bytes(), path.stat().st_size // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
        for spoilt in flipped, whole[:-1], whole + b"0", None:
            path.unlink() if spoilt is None else path.write_bytes(spoilt)
            assert str(path.relative_to(backup)) in fails("admin", "verify-backup", backup).splitlines()[-1]
        path.write_bytes(whole)
    assert "whole" in succeeds("admin", "verify-backup", backup)


def test_a_backup_from_a_newer_build_is_refused(backup, tmp_path, postgres):
    path, target = backup / "manifest.json", Place(tmp_path, postgres)
    manifest = json.loads(path.read_text())["backup"]
    manifest["migrations"].append({"version": 9999, "checksum": "00"})
    digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    for newer in {"format": 2, "contents": []}, {"format": 1, "sha256": digest, "backup": manifest}:
        path.write_text(json.dumps(newer))
        assert "from a newer tuneryd" in target.refusal("admin", "restore", backup, "--as", "copy")
    assert target.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == "0"


def test_an_interrupted_restore_starts_no_service_and_can_be_repeated(saved, backup, tmp_path, postgres, s3):
    target, restore = Place(tmp_path, postgres, s3), ["restore", backup, "--as", "replacement"]
    large = holding(backup, CONTENTS[-1])
    large.write_bytes(CONTENTS[-1][:-1] + b"?")
    assert large.name in target.refusal("admin", *restore).splitlines()[-1]
    large.write_bytes(CONTENTS[-1])
    with target.held_at("ALTER TABLE", *restore) as process:
        process.kill()
    assert "has not finished" in target.refusal("serve", "--listen", "127.0.0.1:0")
    assert "another restore" in target.refusal("admin", *restore[:-1], "copy")

    target.admin(*restore)
    assert not s3.unfinished(target.bucket)
    with target.serving(saved.key) as client:
        assert [content(client, file) for file in saved.files] == CONTENTS


def test_nothing_is_written_over(saved, backup, tmp_path, postgres):
    source, fresh = saved.source, Place(tmp_path, postgres)
    restore, before = ["admin", "restore", backup, "--as", "copy"], source.stored()
    theirs, empty = (place.settings["TUNERY_STORAGE_URL"] for place in (source, fresh))
    assert "database is not empty" in source.refusal(*restore, TUNERY_STORAGE_URL=empty)
    assert "objects is not empty" in fresh.refusal(*restore, TUNERY_STORAGE_URL=theirs)
    assert "is not a backup" in source.refusal("admin", "backup", source.objects)
    assert "not marked as this database's" in source.refusal(
        "admin", "backup", backup, TUNERY_STORAGE_URL=empty
    )
    assert "never run" in fresh.refusal("admin", "backup", backup)
    assert "holds no database" in fails("admin", "backup", backup, "--data-dir", tmp_path / "typo")
    assert source.stored() == before and "3 objects" in succeeds("admin", "verify-backup", backup)


def test_a_damaged_object_is_reported_and_the_rest_and_any_new_table_are_saved(saved, tmp_path):
    source, backup, stored = saved.source, tmp_path / "backup", holding(saved.source.folder, b"one")
    stored.write_bytes(b"0ne")
    source.sql("CREATE TABLE added_later AS SELECT 42 AS answer")
    try:
        said = source.refusal("admin", "backup", backup)
    finally:
        stored.write_bytes(b"one")
        source.sql("DROP TABLE added_later")
    assert stored.name in said and "lacks 1 objects" in said
    assert (backup / "database-a/added_later.tsv").read_text() == "42\n"
    assert "Objects copied: 1." in source.admin("backup", backup)
