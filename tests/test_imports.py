"""Files that the service fetches, the secrets it uses for that, and where it may connect."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import lessons, servers, tuneryd
from harness.client import jsonl
from harness.lessons import LESSONS
from harness.waiting import until
from harness.web import Page, Site, self_signed

IMPORTS = "/v1/files/imports"
DATA = jsonl(LESSONS)


@pytest.fixture(scope="module")
def importer(tmp_path_factory, postgres, s3, hub):
    settings = {
        "HF_ENDPOINT": hub.url,
        "TUNERY_OUTBOUND_ALLOW": "127.0.0.2/32, 127.0.0.3/32",
        "TUNERY_IMPORT_PREFIXES": "s3://lab-data/open",
        "TUNERY_SECRET_KEY": "k" * 32,
        "TUNERY_MAX_FILE_BYTES": "100000",
    }
    with tuneryd.apart(tmp_path_factory.mktemp("importer"), postgres, s3, **settings) as setup:
        yield setup


@pytest.fixture
def client(importer):
    return importer.client.in_new_project()


@pytest.fixture
def allowed():
    with Site("127.0.0.2") as site:
        yield site


def fetch(client, **source):
    return client.settled(client.post(IMPORTS, **source)["id"])


def redirect(to):
    return Page(status=302, headers={"Location": to})


def test_a_url_is_fetched_through_redirects_and_its_token_stays_with_the_first_host(client, allowed):
    client.post("/v1/secrets", name="site", value="t0ken\n", hosts=[f"127.0.0.2:{allowed.port}"])
    with Site("127.0.0.3") as other:
        allowed.pages["/train.jsonl"] = Page(status=307, headers={"Location": "moved"}, token="t0ken")
        allowed.pages["/moved"] = Page(status=302, headers={"Location": f"{other.url}/cdn"}, token="t0ken")
        other.pages["/cdn"] = Page(DATA)
        assert "401" in fetch(client, url=f"{allowed.url}/train.jsonl").status_details
        file = fetch(client, url=f"{allowed.url}/train.jsonl?signature=1", secret="site")
    assert (file.filename, file.bytes, client.records(file.id)) == ("train.jsonl", len(DATA), LESSONS)
    assert [headers["Authorization"] for _, headers in other.requests] == [None]


def test_https_is_fetched_only_from_a_server_whose_certificate_is_trusted(tmp_path, postgres, s3):
    known, unknown = (self_signed(tmp_path / f"{name}.pem", "127.0.0.2") for name in ["known", "unknown"])
    settings = {"TUNERY_OUTBOUND_ALLOW": "127.0.0.2/32", "SSL_CERT_FILE": str(tmp_path / "known.pem")}
    with (
        tuneryd.apart(tmp_path, postgres, s3, **settings) as setup,
        Site("127.0.0.2", known) as trusted,
        Site("127.0.0.2", unknown) as stranger,
    ):
        trusted.pages["/data"] = stranger.pages["/data"] = Page(DATA)
        assert setup.client.records(fetch(setup.client, url=f"{trusted.url}/data").id) == LESSONS
        assert "certificate" in fetch(setup.client, url=f"{stranger.url}/data").status_details
        assert stranger.requests == []


def test_no_spelling_or_redirect_reaches_an_address_that_is_not_allowed(client, allowed):
    with Site("127.0.0.1") as private:
        private.pages["/"] = Page(DATA)
        for host in ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "localhost"]:
            for url in [f"{scheme}://{host}:{private.port}/" for scheme in ["http", "https"]]:
                allowed.pages["/bounce"] = redirect(url)
                assert "TUNERY_OUTBOUND_ALLOW" in fetch(client, url=f"{allowed.url}/bounce").status_details
                if host == "localhost":
                    assert "TUNERY_OUTBOUND_ALLOW" in fetch(client, url=url).status_details
                else:
                    assert (
                        client.refusal(400, "POST", IMPORTS, json={"url": url})["code"]
                        == "address_not_allowed"
                    )
        assert private.requests == []


def test_a_failed_download_is_an_error_and_never_half_a_dataset(client, allowed):
    allowed.pages["/cut"] = Page(DATA, headers={"Content-Length": len(DATA) + 100})
    allowed.pages["/loop"] = redirect("/loop")
    allowed.pages["/huge"] = Page(headers={"Content-Length": 100_001})
    allowed.pages["/local"] = redirect("file:///nothing")
    for path, hint in {
        "cut": "failed",
        "loop": "too often",
        "huge": "limit",
        "no": "404",
        "local": "https",
    }.items():
        file = fetch(client, url=f"{allowed.url}/{path}")
        assert file.status == "error" and hint in file.status_details
        client.refusal(409, "GET", f"/v1/files/{file.id}/content")
    for source in [{}, {"url": "file:///nothing"}, {"url": allowed.url.replace("//", "//me:pw@")}]:
        client.refusal(400, "POST", IMPORTS, json=source)


def test_a_listed_bucket_prefix_is_imported_and_no_other(importer, client, s3):
    s3.client.create_bucket(Bucket="lab-data")
    shards = {f"open/chats/part-0000{n}.jsonl": jsonl([record]) for n, record in enumerate(LESSONS)}
    for key, body in {**shards, "open-not/secret.jsonl": DATA}.items():
        s3.client.put_object(Bucket="lab-data", Key=key, Body=body)

    assert client.records(fetch(client, url="s3://lab-data/open/chats/").id) == LESSONS
    assert client.records(fetch(client, url="s3://lab-data/open/chats/part-00001.jsonl").id) == LESSONS[1:2]
    assert "prefix" in fetch(client, url="s3://lab-data/open/nothing").status_details
    for url in [
        "s3://lab-data/open-not",
        "s3://lab-data/open/../open-not",
        f"s3://{importer.bucket}/objects",
    ]:
        assert "TUNERY_IMPORT_PREFIXES" in client.refusal(400, "POST", IMPORTS, json={"url": url})["message"]


def test_a_private_hugging_face_dataset_needs_the_projects_own_secret(importer, client, hub):
    files = {f"data/train-0000{n}-of-00003.jsonl": jsonl([record]) for n, record in enumerate(LESSONS)}
    files |= {"data/test-00000-of-00001.jsonl": jsonl(LESSONS[:1]), "README.md": b"# Chats"}
    hub.publish("lab/chats", files, kind="datasets", token="hf_private")
    source = {"huggingface": {"dataset": "lab/chats"}}
    assert "secret" in client.refusal(404, "POST", IMPORTS, json=source)["message"]

    client.post("/v1/secrets", name="hf", value="hf_private")
    assert client.records(fetch(client, **source, secret="hf").id) == LESSONS
    test_split = fetch(client, huggingface={"dataset": "lab/chats", "path": "data/test"}, secret="hf")
    assert client.records(test_split.id) == LESSONS[:1]
    stranger = importer.client.in_new_project()
    assert (
        stranger.refusal(404, "POST", IMPORTS, json={**source, "secret": "hf"})["code"] == "secret_not_found"
    )


def test_a_secret_goes_only_to_the_hosts_that_were_stored_with_it(client, allowed):
    def refused(**source):
        error = client.refusal(400, "POST", IMPORTS, json={**source, "secret": "site"})
        return (error["code"], error["param"]) == ("secret_not_allowed", "secret")

    allowed.pages["/data"] = Page(DATA, token="t0ken")
    url, host = f"{allowed.url}/data", f"127.0.0.2:{allowed.port}"
    for hosts in [], ["127.0.0.2"], [f"127.0.0.3:{allowed.port}"]:
        client.post("/v1/secrets", name="site", value="t0ken", hosts=hosts)
        assert refused(url=url)
    assert refused(huggingface={"dataset": "lab/chats"}) and allowed.requests == []

    # Only someone who knows the value can name another host.
    assert (
        client.refusal(400, "POST", "/v1/secrets", json={"name": "site", "hosts": [host]})["param"] == "value"
    )
    for bad in allowed.url, f"{host}/data", "*.example", f"me@{host}", "":
        body = {"name": "site", "value": "t0ken", "hosts": [bad]}
        assert client.refusal(400, "POST", "/v1/secrets", json=body)["param"] == "hosts"
    assert client.post("/v1/secrets", name="site", value="t0ken", hosts=[host])["hosts"] == [host]
    assert fetch(client, url=url, secret="site").status == "processed"


def test_secrets_are_encrypted_and_never_returned(importer, client):
    first = client.post("/v1/secrets", name="token", value="first-value")
    second = client.post("/v1/secrets", name="token", value="second-value")
    assert first["id"] == second["id"] and client.get("/v1/secrets")["data"] == [second]
    stored = servers.sql(importer.database_url, "SELECT encode(sealed, 'escape'), secrets FROM secrets")
    assert first["id"] in stored
    assert "-value" not in f"{first} {second} {stored} {importer.api.output()}"
    importer.client.refusal(404, "DELETE", f"/v1/secrets/{first['id']}")
    assert client.http.delete("/v1/secrets/token").json()["id"] == first["id"]
    assert client.get("/v1/secrets")["data"] == []


def test_without_a_key_secrets_are_refused(service):
    error = service.client.refusal(409, "POST", "/v1/secrets", json={"name": "a", "value": "b"})
    assert "TUNERY_SECRET_KEY" in error["message"]


def test_stalled_imports_hold_up_no_upload_and_end_when_deleted(importer, client, allowed):
    allowed.pages |= {"/stalled": Page(DATA, gate=threading.Event()), "/quick": Page(DATA)}
    with ThreadPoolExecutor(4) as pool:
        stalled = list(pool.map(lambda _: client.post(IMPORTS, url=f"{allowed.url}/stalled"), range(4)))
    assert importer.client.openai.files.create(file=DATA, purpose="fine-tune").status == "processed"
    for file in stalled:
        client.openai.files.delete(file["id"])
    quick = client.post(IMPORTS, url=f"{allowed.url}/quick")["id"]
    until(lambda: client.openai.files.retrieve(quick).status == "processed", timeout=30)


def test_jobs_wait_for_slow_imports_which_survive_a_kill(importer, allowed):
    client, gate = importer.client, threading.Event()
    allowed.pages |= {"/good": Page(DATA, gate=gate), "/bad": Page(DATA + b"{\n", gate=gate)}
    files = [client.post(IMPORTS, url=f"{allowed.url}/{name}") for name in ["good", "bad"]]
    good, bad = (client.post("/v1/fine_tuning/jobs", **lessons.request(file["id"])) for file in files)
    assert (files[0]["status"], good["status"]) == ("uploaded", "validating_files")

    importer.api.stop(signal.SIGKILL)
    gate.set()
    importer.api.start()
    assert "Line 4" in client.wait(bad["id"], "failed")["error"]["message"]
    until(lambda: client.attempts(good["id"]))
    assert client.job(good["id"])["hyperparameters"]["n_epochs"] == 50


def test_one_projects_slow_imports_hold_up_no_other_projects(importer, client, allowed):
    gate = threading.Event()
    allowed.pages |= {"/slow.jsonl": Page(DATA, gate=gate), "/quick.jsonl": Page(DATA)}
    try:
        slow = [client.post(IMPORTS, url=f"{allowed.url}/slow.jsonl")["id"] for _ in range(6)]
        until(lambda: len(allowed.requests) == 4)
        assert fetch(importer.client.in_new_project(), url=f"{allowed.url}/quick.jsonl").status == "processed"
        assert [path for path, _ in allowed.requests] == ["/slow.jsonl"] * 4 + ["/quick.jsonl"]
    finally:
        gate.set()
    assert {client.settled(file).status for file in slow} == {"processed"}
