"""Datasets through the API: reports, records, mappings, and what jobs make of them."""

import csv
import gzip
import hashlib
import io
import json
import os
from pathlib import Path

import openai
import pytest

from harness import lessons, tuneryd
from harness.client import jsonl
from harness.lessons import LESSONS
from harness.waiting import until

JOBS = "/v1/fine_tuning/jobs"


def pairs(numbers):
    return [{"prompt": f"What follows {n}?", "completion": str(n + 1)} for n in numbers]


def messages(client, job_id):
    return "\n".join(event.message for event in client.events(job_id))


def test_a_file_is_kept_as_sent_and_judged_by_its_content(client):
    sent = gzip.compress(json.dumps(LESSONS, indent=1).encode("utf-16"))
    file = client.openai.files.create(file=("naïve; name.csv", sent), purpose="fine-tune")
    assert (file.status, file.filename, file.bytes) == ("processed", "naïve; name.csv", len(sent))
    assert file.sha256 == hashlib.sha256(sent).hexdigest()
    assert client.openai.files.content(file.id).content == sent
    report = client.get(f"/v1/files/{file.id}/report")
    assert (report["layout"], report["records"], report["valid_records"]) == ("chat", 3, 3)
    assert client.records(file.id) == LESSONS


@pytest.mark.parametrize("count", [999, 1000, 2000, 2345])
def test_records_page_without_a_gap_or_a_repeat(client, count):
    file = client.upload(pairs(range(count)))
    for limit in [250, 777]:
        assert client.records(file.id, limit) == pairs(range(count))
    for after in [count, count + 5000]:
        assert client.get(f"/v1/files/{file.id}/records", after=after)["data"] == []


def test_files_are_listed_in_order_even_while_they_are_deleted(client):
    ids = [client.upload(pairs([n])).id for n in range(5)]
    stored = client.upload(b"\0\1 no dataset", "code.bin", purpose="user_data")
    assert stored.status == "processed"
    assert client.refusal(400, "GET", f"/v1/files/{stored.id}/report")["code"] == "not_a_dataset"
    assert "purpose" in client.refusal(400, "POST", JOBS, json=lessons.request(stored.id))["message"]
    assert [file.id for file in client.openai.files.list(limit=2)] == [stored.id, *ids[::-1]]
    listed = client.openai.files.list(limit=2, order="asc", purpose="fine-tune")
    assert [client.openai.files.delete(file.id).id for file in listed] == ids


def test_a_bad_form_is_refused_by_field(client):
    file = {"file": ("a.jsonl", jsonl(LESSONS))}
    for data, files, param in [
        ({}, file, "purpose"),
        ({"purpose": "batch"}, file, "purpose"),
        ({"purpose": "fine-tune-results"}, file, "purpose"),
        ({"purpose": "fine-tune"}, {"data": ("a", b"1")}, "data"),
        ({"purpose": "fine-tune", "expires_after[seconds]": "5"}, file, "expires_after.seconds"),
    ]:
        assert client.refusal(400, "POST", "/v1/files", data=data, files=files)["param"] == param
    assert "multipart" in client.refusal(400, "POST", "/v1/files", json={})["message"]
    after = {"anchor": "created_at", "seconds": 3600}
    made = client.openai.files.create(file=file["file"], purpose="fine-tune", expires_after=after)
    assert made.expires_at == made.created_at + 3600


def test_an_unclear_layout_asks_and_a_mapping_answers_without_another_upload(client):
    file = client.upload([{"alpha": f"Q{n}?", "beta": {"gamma": [f"A{n}"]}} for n in range(3)])
    report = client.get(f"/v1/files/{file.id}/report")
    assert file.status == "error" and report["layout"] is None
    assert "alpha" in report["columns"] and "mapping" in report["question"]
    assert "mapping" in client.refusal(400, "POST", JOBS, json=lessons.request(file.id))["message"]

    mapped = client.post(
        f"/v1/files/{file.id}/mapping", columns={"prompt": "alpha", "completion": "beta.gamma[0]"}
    )
    assert mapped["id"] != file.id and mapped["sha256"] == file.sha256
    assert client.openai.files.retrieve(file.id) == file
    client.openai.files.delete(file.id)
    assert client.records(mapped["id"]) == [{"prompt": f"Q{n}?", "completion": f"A{n}"} for n in range(3)]
    assert client.wait(client.post(JOBS, **lessons.request(mapped["id"], dry_run=True))["id"])
    client.refusal(400, "POST", f"/v1/files/{mapped['id']}/mapping", json={"columns": {"colour": "alpha"}})


def test_a_job_refuses_a_layout_that_its_method_cannot_train_on(client):
    file = client.upload([{"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}])
    assert "preference" in client.refusal(400, "POST", JOBS, json=lessons.request(file.id))["message"]


def test_invalid_records_are_skipped_only_when_asked_and_undesirable_answers_are_never_learnt(client):
    good, bad = ({**record, "label": label} for record, label in zip(LESSONS, [True, False], strict=False))
    content = jsonl([good, bad]) + b"{oops\0\n"
    client.refusal(400, "POST", JOBS, json=lessons.request(client.upload(content).id))
    job = client.wait(lessons.start(client, records=content, skip_invalid_records=True, dry_run=True))
    assert "Line 3" in messages(client, job["id"]) and "avoid" in messages(client, job["id"])
    assert (job["preflight"]["examples"], job["preflight"]["loss_tokens"]) == (1, len("Green.") + 1)


def test_a_split_is_held_out_from_200_distinct_records_unless_turned_off(client):
    def counts(records, **fields):
        job = client.wait(lessons.start(client, records=records, dry_run=True, **fields))
        held = (job["preflight"]["validation"] or {"examples": 0})["examples"]
        assert (f"Held out {held} records" in messages(client, job["id"])) == (held > 0)
        return job["preflight"]["examples"], held

    kept, held = counts(pairs(range(200)))
    assert kept + held == 200 and 0 < held <= 40
    assert counts(pairs(range(200)), hold_out=False) == (200, 0)
    assert counts(pairs(range(199)) * 2) == (398, 0)


def test_overlap_with_the_validation_file_is_reported(client):
    training, validation = client.upload(pairs(range(50))), client.upload(pairs(range(47, 57)))
    assert client.get(f"/v1/files/{training.id}/report", validation_file=validation.id)["overlap"] == 3
    job = client.post(JOBS, **lessons.request(training.id, validation_file=validation.id, dry_run=True))
    client.wait(job["id"])
    assert "3 of 10 validation records" in messages(client, job["id"])


def test_a_file_that_a_live_job_needs_cannot_be_deleted(service):
    client = service.client
    file = client.upload(LESSONS)
    job = client.post(JOBS, **lessons.request(file.id))
    with pytest.raises(openai.ConflictError, match="cancel"):
        client.openai.files.delete(file.id)
    client.openai.fine_tuning.jobs.cancel(job["id"])
    assert client.openai.files.delete(file.id).deleted
    assert client.job(job["id"])["training_file"] == file.id


def test_limits_are_settings_and_deleted_bytes_leave_storage(tmp_path, postgres, s3):
    limits = {"TUNERY_MAX_FILE_BYTES": "5000", "TUNERY_MAX_RECORD_BYTES": "1000"}
    with tuneryd.apart(tmp_path, postgres, s3, TUNERY_BLOB_GRACE_SECONDS="4", **limits) as setup:
        client = setup.client
        for size in [5001, 100_000]:
            with pytest.raises(openai.APIStatusError, match="TUNERY_MAX_FILE_BYTES") as raised:
                client.upload(b"x" * size)
            assert raised.value.status_code == 413
        too_large = {"bytes": 5001, "filename": "a", "purpose": "fine-tune"}
        client.refusal(413, "POST", "/v1/uploads", json=too_large)
        long = client.upload([*pairs([1]), {"prompt": "?", "completion": "x" * 1000}])
        assert long.status == "error" and "Line 2" in long.status_details
        assert client.records(long.id) == [], "a refused file gives no records"
        dataset = client.upload(pairs([1]))

        twins = [client.upload(b"t" * 4321, purpose="user_data") for _ in range(2)]
        single = client.upload(b"s" * 1234, purpose="user_data")
        until(lambda: s3.sizes(setup.bucket).count(4321) == 1)
        for file in twins[0], single:
            client.openai.files.delete(file.id)
        until(lambda: 1234 not in s3.sizes(setup.bucket))
        assert client.openai.files.content(twins[1].id).content == b"t" * 4321
        assert client.records(dataset.id) == pairs([1])


def test_damaged_storage_is_never_passed_off_as_the_file_and_another_upload_mends_it(up, client):
    content = client.key.encode() * 9
    file = client.upload(content, purpose="user_data")
    objects = (up.data_dir / "objects").glob(f"projects/{client.get('/v1/projects')['data'][0]['id']}/*")
    stored = next(objects)
    stored.write_bytes(content[:-1] + b"?")
    with pytest.raises(openai.APIConnectionError):
        client.openai.files.content(file.id)
    assert "damaged" in client.post(f"/v1/files/{file.id}/mapping")["status_details"]
    stored.unlink()
    assert client.refusal(409, "GET", f"/v1/files/{file.id}/content")["code"] == "object_damaged"
    client.upload(content, purpose="user_data")
    assert client.openai.files.content(file.id).content == content


def test_public_samples_give_their_layout_and_count(client):
    if "TUNERY_SAMPLES" not in os.environ:
        pytest.skip("TUNERY_SAMPLES does not name a folder of public datasets with an INDEX.tsv")
    folder = Path(os.environ["TUNERY_SAMPLES"])
    rows = list(csv.DictReader(io.StringIO((folder / "INDEX.tsv").read_text()), delimiter="\t"))
    assert rows
    for row in rows:
        file = client.upload((folder / row["file"]).read_bytes(), "upload")
        report = client.get(f"/v1/files/{file.id}/report")
        assert report["layout"] == row["layout"], row["file"]
        assert row["records"] in {"any", str(report["records"])}, row["file"]
        assert len(client.records(file.id)) == report["valid_records"] - report["undesirable_records"]
