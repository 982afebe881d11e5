"""Storage comes to hold exactly what the database uses, and only its owner removes anything."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from harness.backups import BUSY_JANITOR, Place, content, keep, succeeds
from harness.servers import sql
from harness.waiting import until

NOT_OURS = "no object is removed"


def test_no_reference_to_a_blob_or_an_object_is_unknown_to_the_janitor(tmp_path, postgres):
    place = Place(tmp_path, postgres)
    succeeds("migrate", **place.settings)

    def columns(query):
        return set(place.sql(query).split())

    read_by = """SELECT table_name || '.' || column_name FROM information_schema.view_column_usage
        WHERE view_name ="""
    references = columns("""SELECT conrelid::regclass || '.' || attname FROM pg_constraint
        JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
        WHERE confrelid = 'blobs'::regclass""")
    named = """SELECT relname || '.' || attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE relkind = 'r' AND attname LIKE"""
    assert columns(f"{named} '%blob_id%'") <= references
    # A pack is kept by the snapshots that use it.
    assert references - columns(f"{read_by} 'blob_uses'") == {"packed_contents.blob_id"}
    assert columns(f"{named} '%object_key%'") - columns(f"{read_by} 'object_uses'") == {"garbage.object_key"}


class User:
    """Stores and deletes the same few contents as the others, which revives them as they are collected."""

    def __init__(self, client, seed):
        self.client, self.random, self.files = client, random.Random(seed), {}

    def act(self):
        data = b"content %d" % self.random.randrange(6)
        self.random.choice([self.send, self.send_in_parts, self.abandon, self.delete, self.delete])(data)
        for file, data in self.files.items():
            assert content(self.client, file) == data

    def send(self, data):
        self.files[keep(self.client, data)] = data

    def abandon(self, data, parts=1):
        upload = self.client.post("/v1/uploads", filename="a", purpose="user_data", bytes=len(data))["id"]
        pieces = [data] if parts == 1 else [data[:4], data[4:]]
        sent = [self.client.http.post(f"/v1/uploads/{upload}/parts", files={"data": p}) for p in pieces]
        return upload, [response.json().get("id", "expired") for response in sent]

    def send_in_parts(self, data):
        upload, parts = self.abandon(data, self.random.choice([1, 2]))
        done = self.client.http.post(f"/v1/uploads/{upload}/complete", json={"part_ids": parts}).json()
        if "error" in done:
            assert done["error"]["code"] == "upload_closed"
        else:
            self.files[self.client.settled(done["file"]["id"]).id] = data

    def delete(self, _):
        if self.files:
            file = self.random.choice(list(self.files))
            self.client.openai.files.delete(file)
            del self.files[file]


def test_whatever_users_do_storage_ends_up_with_all_that_is_used_and_nothing_else(tmp_path, postgres):
    place = Place(tmp_path, postgres, **BUSY_JANITOR)
    with place.serving() as client, ThreadPoolExecutor() as pool:
        users = [User(client, seed) for seed in range(3)]
        for _ in range(12):
            place.age()
            list(pool.map(lambda user: [user.act() for _ in range(3)], users))
        used = {data for user in users for data in user.files.values()}
        assert 0 < len(used) < int(place.sql("SELECT last_value FROM blobs_id_seq"))
        until(lambda: place.age() or place.stored(), lambda keys: len(keys) <= len(used))
        place.await_janitor()
        assert sorted((place.objects / key).read_bytes() for key in place.stored()) == sorted(used)
        assert all(content(client, file) == data for user in users for file, data in user.files.items())


@pytest.mark.parametrize("kind", ["bucket", "folder"])
def test_a_write_cut_off_by_kill_9_leaves_nothing_for_good(kind, tmp_path, postgres, s3):
    place, killed = Place(tmp_path, postgres, s3 if kind == "bucket" else None), threading.Event()

    def taking_room():
        return place.stored() | set(s3.unfinished(place.bucket) if kind == "bucket" else [])

    def body():
        yield b'--cut\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'
        yield b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        yield os.urandom(6 << 20)
        killed.wait(180)

    def send():
        with suppress(httpx2.TransportError):
            form = {"Content-Type": "multipart/form-data; boundary=cut"}
            client.http.post("/v1/files", content=body(), headers=form)

    with place.serving() as client, ThreadPoolExecutor() as pool:
        file, before = keep(client, b"kept"), taking_room()
        sending = pool.submit(send)
        until(lambda: taking_room() > before)
        place.api.stop(signal.SIGKILL)
        killed.set()
        sending.result()
    with place.serving(client.key, **BUSY_JANITOR) as client:
        place.await_janitor()
        assert taking_room() > before, "another process might still be writing it"
        place.age()
        until(lambda: taking_room() == before)
        assert content(client, file) == b"kept"


def test_only_the_database_that_owns_the_storage_removes_from_it(tmp_path, postgres):
    original = Place(tmp_path, postgres, **BUSY_JANITOR)
    with original.serving() as admin:
        project = admin.post("/v1/projects", name="team")["id"]
        member = admin.with_new_key("owner", project_id=project)
        file, _ = keep(admin, b"precious"), keep(member, b"precious too")
        original.await_janitor()
    stored, shared = original.stored(), {"TUNERY_STORAGE_URL": original.objects.as_uri(), **BUSY_JANITOR}

    def tries_in_vain(place):
        place.age()
        seen = place.api.output().count(NOT_OURS)
        until(lambda: place.api.output().count(NOT_OURS) >= seen + 2)
        assert original.stored() == stored

    empty = Place(tmp_path, postgres, **shared)
    with empty.serving():
        tries_in_vain(empty)

    copy = Place(tmp_path, postgres, **shared)
    name, template = (place.database_url.rpartition("/")[2] for place in (copy, original))
    sql(postgres.admin_url, f"DROP DATABASE {name}")
    sql(postgres.admin_url, f"CREATE DATABASE {name} TEMPLATE {template}")
    with copy.serving(admin.key) as client, ThreadPoolExecutor() as pool:
        client.openai.files.delete(file)
        pool.submit(client.http.delete, f"/v1/projects/{project}?confirm=team")
        until(lambda: not copy.sql("SELECT 1 FROM projects WHERE name = 'team'"))
        tries_in_vain(copy)
        copy.api.stop()

    # A physical copy differs only in having missed the owner's later turns.
    original.sql("UPDATE instance SET storage_turn = 0")
    with original.serving(admin.key) as client:
        client.openai.files.delete(file)
        tries_in_vain(original)
        original.admin("claim-storage")
        until(lambda: len(original.stored()) == 1)
