"""No secret reaches a log, an error, the audit log or a batch script."""

import secrets
from urllib.parse import urlsplit

import pytest

from harness import accounting, sites, tuneryd, web
from harness.client import Client
from harness.scripted import said
from harness.serving import pin

VERBOSE = {"RUST_LOG": "trace"}


def made_up():
    return secrets.token_hex(20)


def test_none_shows_at_the_most_verbose_level(tmp_path, postgres, s3, hub, slurm, scripted):
    hidden = {name: made_up() for name in ("cipher", "job's", "hub's", "site's", "signature", "wrong key")}
    hidden |= {"database": urlsplit(postgres.admin_url).password, "storage": s3.env["AWS_SECRET_ACCESS_KEY"]}
    settings = {"TUNERY_SECRET_KEY": hidden["cipher"], "TUNERY_OUTBOUND_ALLOW": "127.0.0.1/32", **VERBOSE}
    with (
        tuneryd.apart(tmp_path, postgres, s3, HF_ENDPOINT=hub.url, **settings) as service,
        web.Site() as site,
    ):
        admin, worker = service.client, service.new_worker(slurm, profile=scripted.profile(), **VERBOSE)
        accounting.open_to_own_code(admin)
        client = admin.with_new_key("member")
        hidden |= {"admin's key": admin.key, "member's key": client.key, "cluster's token": service.token}
        client.post("/v1/secrets", name="job", value=hidden["job's"])
        client.post("/v1/secrets", name="hub", value=hidden["hub's"])
        client.post("/v1/secrets", name="site", value=hidden["site's"], hosts=[urlsplit(site.url).netloc])
        with worker:
            sites.cluster_when(admin, "online")
            small = {"compute": {"cpus_per_node": 1}}
            job = accounting.command(
                client, "echo length ${#TOKEN}; exit 1", secrets={"TOKEN": "job"}, **small
            )
            [replica] = pin(client, **small)
            assert said(client) == "base"
            hidden["replica's"] = scripted.start_of(replica["id"])["secret"]
            shown = [client.wait(job, "failed"), client.attempts(job), client.messages(job), client.log(job)]
            assert "length 40" in client.log(job) and "#SBATCH" in client.runs(job)[0]["script"]
            scripts = [path.read_text() for path in worker.work_dir.rglob("*.sh")]
            scripts.append(slurm.run("scontrol", "write", "batch_script", replica["slurm_job_id"], "-"))
            assert "#SBATCH" in scripts[-1]

        imports = [
            {"url": f"{site.url}/absent?signature={hidden['signature']}", "secret": "site"},
            {"url": site.url.replace("//", f"//me:{hidden['signature']}@")},
            {"huggingface": {"dataset": "no/such"}, "secret": "hub"},
        ]
        shown += [client.http.post("/v1/files/imports", json=body).text for body in imports]
        assert any(hidden["site's"] in str(headers) for _, headers in site.requests)
        shown.append(Client(admin.url, hidden["wrong key"]).refusal(401, "GET", "/v1/files"))
        shown.append(client.refusal(400, "POST", "/v1/secrets", json={"name": "", "value": hidden["job's"]}))
        shown += [client.every("/v1/files"), accounting.whole_audit_log(admin)]
    logs = service.api.output(), worker.output()
    assert all("TRACE" in log for log in logs)
    for place, text in {
        "API": logs[0],
        "worker": logs[1],
        "scripts": str(scripts),
        "answers": str(shown),
    }.items():
        assert [name for name, value in hidden.items() if value in text] == [], place


@pytest.mark.parametrize(
    "fault", ["password", "parameter", "unreadable", "storage key", "storage address", "help"]
)
def test_none_shows_when_the_service_cannot_start(postgres, s3, fault):
    secret, url = made_up(), postgres.new_database()
    password = urlsplit(url).password
    settings = {
        "DATABASE_URL": url,
        "TUNERY_STORAGE_URL": "s3://bucket",
        "TUNERY_ADMIN_KEY": secret,
        **s3.env,
    }
    settings |= {"AWS_SECRET_ACCESS_KEY": secret} | {
        "password": {"DATABASE_URL": url.replace(password, secret)},
        "parameter": {"DATABASE_URL": f"{url}?sslpassword={secret}"},
        "unreadable": {"DATABASE_URL": url.replace(password, f"{secret}/#")},
        "storage key": {},
    }.get(fault, {"TUNERY_STORAGE_URL": f"s3://me:{secret}@bucket"})
    result = tuneryd.run(
        "serve", "--help" if fault == "help" else "--listen=127.0.0.1:0", **settings, **VERBOSE
    )
    output = result.stdout + result.stderr
    assert ("Usage:" if fault == "help" else "error: ") in output
    assert secret not in output and password not in output
