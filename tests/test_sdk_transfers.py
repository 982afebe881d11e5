"""The SDK's uploads and downloads, over connections that break."""

import hashlib
import io
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import tunery
from harness import flaky
from tunery._transfer import uploads

pytestmark = pytest.mark.usefixtures("own_home")
PART = 1000
PARTS = "POST /v1/uploads/.*/parts"
CONTENT = random.Random(0).randbytes(5 * PART + 1)
UPLOAD = f"""
import sys, tunery, tunery._transfer.uploads as uploads
uploads.PART_BYTES, uploads.PARTS_AT_ONCE = {PART}, 1
tunery.Client(*sys.argv[1:3]).files.upload(sys.argv[3], purpose="user_data")
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", PART)
    (path := tmp_path / "weights é.bin").write_bytes(CONTENT)
    return path


def upload(sdk, path, **options):
    return sdk.files.upload(path, purpose="user_data", **options)


def interrupt_after_three_parts(sdk, proxy, source, monkeypatch):
    monkeypatch.setattr(uploads, "PARTS_AT_ONCE", 1)
    proxy.spoil(PARTS, *[flaky.Exchange.relay] * 3, *[flaky.drop] * 7)
    with pytest.raises(tunery.ConnectionFailed):
        upload(sdk, source)
    upload_id = proxy.seen(PARTS)[0].line.split("/")[3]
    proxy.requests.clear()
    return upload_id


def test_every_step_of_an_upload_may_fail_and_one_file_results(sdk, proxy, source):
    proxy.spoil("POST /v1/uploads$", flaky.lose_answer)
    proxy.spoil(PARTS, flaky.drop, flaky.lose_answer, flaky.answer(502, b"Bad gateway"))
    proxy.spoil("POST .*/complete", flaky.lose_answer)
    file = upload(sdk, source, expires_after_seconds=3600)
    assert (file.filename, file.status, bool(file.expires_at)) == (source.name, "processed", True)
    assert [found.sha256 for found in sdk.files.list()] == [hashlib.sha256(CONTENT).hexdigest()]


def test_an_upload_goes_on_after_its_process_was_killed(sdk, client, proxy, source):
    def kill(_):
        process.kill()

    proxy.spoil(PARTS, *[flaky.Exchange.relay] * 4, kill)
    command = [sys.executable, "-c", UPLOAD, proxy.url, client.key, source]
    with subprocess.Popen(command, cwd=Path(tunery.__file__).parents[1]) as process:
        assert process.wait() == -9
    proxy.requests.clear()
    assert sdk.files.content(upload(sdk, source).id) == CONTENT
    assert len(proxy.seen(PARTS)) == 2
    assert upload(sdk, source).id != sdk.files.list(order="asc").first().id


def test_parts_that_were_edited_since_are_sent_again(sdk, proxy, source, monkeypatch):
    interrupt_after_three_parts(sdk, proxy, source, monkeypatch)
    source.write_bytes(edited := b"edit" + CONTENT[4:])
    assert sdk.files.content(upload(sdk, source).id) == edited
    assert len(proxy.seen(PARTS)) == 4


def test_an_upload_that_was_closed_meanwhile_starts_again(sdk, proxy, source, monkeypatch):
    assert (
        sdk.uploads.cancel(interrupt_after_three_parts(sdk, proxy, source, monkeypatch)).status == "cancelled"
    )
    assert sdk.files.content(upload(sdk, source).id) == CONTENT


def test_a_file_that_changes_during_its_upload_is_refused(sdk, proxy, source, monkeypatch):
    monkeypatch.setattr(uploads, "PARTS_AT_ONCE", 1)
    proxy.spoil(PARTS, flaky.preceded_by(lambda: source.write_bytes(CONTENT * 2)))
    with pytest.raises(tunery.TransferFailed, match="changed during"):
        upload(sdk, source)
    assert sdk.files.list().first() is None


def test_bytes_that_were_spoiled_on_the_way_never_become_a_usable_file(sdk, proxy, source, monkeypatch):
    def spoil(exchange):
        exchange.body = exchange.body.replace(CONTENT[:8], bytes(8))
        exchange.relay()

    monkeypatch.setattr(uploads, "PARTS_AT_ONCE", 1)
    proxy.spoil(PARTS, spoil)
    with pytest.raises(tunery.FileFailed, match=r"(?i)md5"):
        sdk.files.wait(upload(sdk, source, wait=False).id, check=True)


def test_a_folder_is_sent_as_a_tar_with_all_its_files(sdk, source, tmp_path):
    files = {f"cats/{'long' * 40}é.jpg": CONTENT, "empty": b"", ".gitignore": b"*", ".git/HEAD": b"x"}
    for path, content in files.items():
        (tmp_path / "pets" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pets" / path).write_bytes(content)
    (tmp_path / "pets/linked").symlink_to(source)
    file = upload(sdk, tmp_path / "pets")
    with tarfile.open(fileobj=io.BytesIO(sdk.files.content(file.id))) as archive:
        sent = {member.name: archive.extractfile(member).read() for member in archive}
    del files[".git/HEAD"]
    assert (file.filename, sent) == ("pets.tar", files | {"linked": CONTENT})
    (tmp_path / "pets/cats/all").symlink_to("..")
    with pytest.raises(OSError, match="folder that holds it"):
        upload(sdk, tmp_path / "pets")


def test_a_dataset_is_reported_mapped_and_listed(sdk, tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\n" + "".join(f"ask {n},say {n}\n" for n in range(12)))
    unread = sdk.files.upload(path)
    assert sdk.files.report(unread.id).columns == ["x", "y"]
    mapped = sdk.files.map(unread.id, layout="prompt_completion", columns={"prompt": "x", "completion": "y"})
    assert sdk.files.report(sdk.files.wait(mapped.id).id, validation_file=mapped.id).overlap == 12
    assert list(sdk.files.records(mapped.id, limit=1)) == [{"prompt": "ask 0", "completion": "say 0"}]
    assert sdk.files.delete(unread.id).deleted


def test_a_direct_upload_goes_straight_to_s3(service, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 << 20)
    (path := tmp_path / "large").write_bytes(content := CONTENT * 1100)
    with flaky.Proxy(service.client.url) as proxy, tunery.Client(proxy.url, service.client.key) as sdk:
        assert upload(sdk, path, direct=True).sha256 == hashlib.sha256(content).hexdigest()
    assert sum(len(request.body) for request in proxy.requests) < 1000


def test_a_download_appears_whole_and_verified_or_not_at_all(sdk, proxy, source, tmp_path):
    file, folder = upload(sdk, source, filename="../../escape.bin"), tmp_path / "down"
    folder.mkdir()
    (target := folder / "escape.bin").write_bytes(b"before")
    proxy.spoil("GET .*/content", *[flaky.altered(bytes.swapcase)] * 2, *[flaky.cut_after(PART)] * 8)
    with pytest.raises(tunery.TransferFailed, match="SHA-256"):
        sdk.files.content(file.id)
    for error in tunery.TransferFailed, tunery.ConnectionFailed:
        with pytest.raises(error):
            sdk.files.download(file.id, target)
        assert {path: path.read_bytes() for path in folder.iterdir()} == {target: b"before"}
    assert (sdk.files.download(file.id, folder), target.read_bytes()) == (target, CONTENT)
    proxy.requests.clear()
    sdk.files.download(file.id, target)
    assert not proxy.seen("GET .*/content")
