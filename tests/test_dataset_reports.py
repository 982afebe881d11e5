"""What a report offers to whoever must answer it, and a dataset's pictures one by one."""

import io
import json
import random

import pytest
from PIL import Image

from harness.materials import zipped

LINE = '{"text": "Some words."}\n'
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>'


def picture(seed, kind="PNG"):
    side = 4 + seed % 20
    pixels = random.Random(seed).randbytes(side * side * 3)
    Image.frombytes("RGB", (side, side), pixels).save(saved := io.BytesIO(), kind)
    return saved.getvalue()


def report_of(client, file_id):
    return client.get(f"/v1/files/{client.settled(file_id).id}/report")


DOUBTS = {
    "two columns": (b"foo,bar\nSky?,Green\nSea?,Pink\n", 2),
    "rivals": (b"prompt,reply,response\nSky?,Pink,Green\n", 2),
    "a rating": (b"prompt,response,rating\nSky?,Green,5\nSea?,Pink,1\n", 1),
    "two lists": (json.dumps({"old": [{"text": "A"}], "new": [{"text": "B"}]}).encode(), 2),
    "no training split": (zipped({"dev.jsonl": LINE, "test.jsonl": LINE}), 3),
    "splits in rows": (b"text,split\na,validation\nb,test\n", 3),
    "texts in folders": (zipped({f"{f}/{n}.txt": f"Words {f} {n}" for f in "ab" for n in range(3)}), 2),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_each_complete_answer_settles_the_question(client, doubt):
    content, count = DOUBTS[doubt]
    file = client.upload(content, "upload")
    asked = report_of(client, file.id)
    mappings = [answer["mapping"] for answer in asked["answers"] if answer["complete"]]
    assert asked["mapping"] is None and len(mappings) == count
    for mapping in mappings:
        settled = report_of(client, client.post(f"/v1/files/{file.id}/mapping", **mapping)["id"])
        assert (settled["question"], settled["answers"], settled["mapping"]) == (None, [], mapping)
        assert settled["valid_records"] > 0


def test_answers_keep_what_was_given_and_samples_show_paths(client):
    rows = [{"a": "é" * 500, "b": {"c": ["\0deep"]}}, {"a": " ", "b": None}, {"a": "next", "b": None}]
    file = client.upload(json.dumps({"old": rows, "new": rows}).encode())
    report = report_of(client, client.post(f"/v1/files/{file.id}/mapping", records="new")["id"])
    assert report["answers"][0] == {
        "mapping": {"records": "new", "columns": {"prompt": "COLUMN", "completion": "COLUMN"}},
        "complete": False,
    }
    samples = {sample["column"]: sample["examples"] for sample in report["samples"]}
    assert (samples["a"], samples["b.c[0]"]) == (["é" * 120 + "…", "next"], ["␀deep"])


def test_each_picture_is_served_as_what_its_bytes_are(client):
    kinds = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"]
    pictures = {f"{kind}/{n}.png": picture(n, kind) for kind in kinds for n in range(15)}
    pictures["PNG/page.png"] = picture(99) + b"<html><script>alert(1)</script></html>"
    file = client.upload(zipped({**pictures, "PNG/drawing.png": SVG}), "pictures.zip")
    records = client.records(file.id)
    assert {record["image"] for record in records} == set(pictures)
    for record in records:
        served = client.http.get(f"/v1/files/{file.id}/images/{record['image_hash']}")
        assert served.content == pictures[record["image"]]
        assert served.headers["content-type"] == f"image/{record['label'].lower()}"
        assert served.headers["x-content-type-options"] == "nosniff"
        assert "sandbox" in served.headers["content-security-policy"]

    known, plain = records[0]["image_hash"], client.upload(LINE.encode())
    unknown = ["0" * 16, "f" * 16, f"{int(known, 16) ^ 1:016x}", "nonsense"]
    for file_id, image_hash in [(plain.id, known), *((file.id, other) for other in unknown)]:
        refused = client.refusal(404, "GET", f"/v1/files/{file_id}/images/{image_hash}")
        assert refused["code"] == "image_not_found"
