"""Files sent in parts: through the API, and straight to S3."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from harness import tuneryd
from harness.client import jsonl
from harness.lessons import LESSONS
from harness.waiting import until

MIB = 1 << 20
DATA = jsonl(LESSONS)


def begin(client, size=None):
    size = size or len(DATA)
    return client.openai.uploads.create(bytes=size, filename="a", mime_type="text/plain", purpose="fine-tune")


def begin_direct(client, size):
    fields = {"filename": "big.bin", "purpose": "user_data", "direct": True, "part_bytes": 5 * MIB}
    return client.post("/v1/uploads", bytes=size, **fields)


def put(part, content):
    return httpx2.put(part["url"], content=content[part["offset"] :][: part["bytes"]], trust_env=False)


@pytest.mark.parametrize("storage", ["up", "service"])
def test_the_official_client_uploads_in_chunks(request, storage):
    client = request.getfixturevalue(storage).client
    content = random.Random(1).randbytes(70 * MIB)
    upload = client.openai.uploads.upload_file_chunked(
        file=content,
        bytes=len(content),
        filename="big.bin",
        mime_type="application/octet-stream",
        purpose="user_data",
        md5=hashlib.md5(content).hexdigest(),
    )
    assert upload.status == "completed"
    assert client.settled(upload.file.id).sha256 == hashlib.sha256(content).hexdigest()
    assert client.openai.files.content(upload.file.id).content == content


def test_parts_come_in_parallel_and_again_and_only_the_named_ones_count(client):
    uploads, upload = client.openai.uploads, begin(client)
    pieces = [DATA[start : start + 50] for start in range(0, len(DATA), 50)]
    with ThreadPoolExecutor() as pool:
        ids = list(pool.map(lambda piece: uploads.parts.create(upload.id, data=piece).id, pieces))
    ids[1] = uploads.parts.create(upload.id, data=pieces[1]).id

    for wrong, hint in [(ids[1:], "name them all"), ([ids[0], *ids], "twice"), (["part_0"], "not a part")]:
        with pytest.raises(openai.BadRequestError, match=hint):
            uploads.complete(upload.id, part_ids=wrong)
    file = uploads.complete(upload.id, part_ids=ids).file
    assert client.records(file.id) == LESSONS
    assert uploads.complete(upload.id, part_ids=ids).file.id == file.id
    with pytest.raises(openai.ConflictError, match="is complete"):
        uploads.parts.create(upload.id, data=b"late")


def test_a_wrong_md5_or_an_oversized_part_is_caught(client):
    uploads, upload = client.openai.uploads, begin(client)
    with pytest.raises(openai.BadRequestError, match="larger than the whole"):
        uploads.parts.create(upload.id, data=DATA + b"!")
    part = uploads.parts.create(upload.id, data=DATA)
    file = client.settled(uploads.complete(upload.id, part_ids=[part.id], md5="0" * 32).file.id)
    assert file.status == "error" and "md5" in file.status_details


def test_an_upload_belongs_to_its_project_and_is_direct_only_with_s3(up, client):
    upload = begin(client)
    up.client.refusal(404, "POST", f"/v1/uploads/{upload.id}/parts", files={"data": DATA})
    up.client.refusal(404, "POST", f"/v1/uploads/{upload.id}/cancel")
    direct = {"bytes": 1, "filename": "a", "purpose": "fine-tune", "direct": True}
    assert client.refusal(400, "POST", "/v1/uploads", json=direct)["param"] == "direct"


def test_parts_go_straight_to_s3(service, s3):
    client, content = service.client, random.Random(2).randbytes(11 * MIB)
    upload = begin_direct(client, len(content))
    complete = f"/v1/uploads/{upload['id']}/complete"
    parts = client.get(f"/v1/uploads/{upload['id']}")["direct_parts"]
    assert [part["bytes"] for part in parts] == [5 * MIB, 5 * MIB, MIB]
    assert parts[0]["url"].startswith(s3.env["AWS_ENDPOINT_URL"])
    with ThreadPoolExecutor() as pool:
        etags = list(pool.map(lambda part: put(part, content).headers["etag"], parts))

    for wrong in [etags[:2], etags[::-1]]:
        assert client.refusal(400, "POST", complete, json={"part_ids": wrong})["param"] == "part_ids"
    file = client.settled(client.post(complete, part_ids=etags)["file"]["id"])
    assert (file.status, file.sha256) == ("processed", hashlib.sha256(content).hexdigest())
    assert client.openai.files.content(file.id).content == content


def test_a_direct_upload_of_more_than_was_declared_is_refused(service):
    upload = begin_direct(service.client, 10)
    etag = put({**upload["direct_parts"][0], "bytes": 11}, b"x" * 11).headers["etag"]
    error = service.client.refusal(
        400, "POST", f"/v1/uploads/{upload['id']}/complete", json={"part_ids": [etag]}
    )
    assert "11 bytes" in error["message"]


def test_abandoned_cancelled_and_joined_parts_are_cleaned_away(tmp_path, postgres, s3):
    with tuneryd.apart(tmp_path, postgres, s3, TUNERY_UPLOAD_IDLE_SECONDS="5") as setup:
        client, uploads = setup.client, setup.client.openai.uploads

        def send(*pieces):
            upload = begin(client, sum(map(len, pieces)))
            return upload.id, [uploads.parts.create(upload.id, data=piece).id for piece in pieces]

        kept = []
        for pieces in [DATA[:101], DATA[101:]], [DATA + b"\n"]:
            upload_id, part_ids = send(*pieces)
            kept.append(uploads.complete(upload_id, part_ids=part_ids).file.id)
        assert uploads.cancel(send(b"c" * 102)[0]).status == "cancelled"
        abandoned, _ = send(b"a" * 103)
        part = begin_direct(client, 104)["direct_parts"][0]
        assert put(part, b"d" * 104).is_success
        s3.client.create_bucket(Bucket="neighbour")
        s3.client.create_multipart_upload(Bucket="neighbour", Key="objects/not-ours")

        assert len(s3.unfinished(setup.bucket)) == 1 and 103 in s3.sizes(setup.bucket)
        until(lambda: not s3.unfinished(setup.bucket) and not {101, 102, 103} & set(s3.sizes(setup.bucket)))
        with pytest.raises(openai.ConflictError, match="expired"):
            uploads.complete(abandoned, part_ids=[])
        assert [client.openai.files.content(file_id).content for file_id in kept] == [DATA, DATA + b"\n"]
