"""HTTPS from the binary itself."""

import shutil
import signal
import ssl
from urllib.parse import urlsplit

import pytest

from harness import accounting, firewall, tuneryd, web, wire
from harness.client import Client
from harness.scripted import held_stream, said
from harness.serving import pin, text_of
from harness.waiting import until


def certificate(folder, name, address="127.0.0.1"):
    web.self_signed(path := folder / f"{name}.pem", address)
    return path


def settings(path):
    return {"TUNERY_TLS_CERT": str(path), "TUNERY_TLS_KEY": str(path.with_suffix(".key"))}


def secured(client, path, check_name=True):
    context = ssl.create_default_context(cafile=path)
    context.check_hostname = check_name
    return Client(client.url.replace("http:", "https:"), client.key, verify=context)


def presented(client):
    return ssl.get_server_certificate(("127.0.0.1", urlsplit(client.url).port))


def test_up_works_under_a_certificate_for_another_name_and_follows_its_renewal(tmp_path, postgres):
    path, renewed = certificate(tmp_path, "first", "192.0.2.1"), certificate(tmp_path, "renewed")
    first = path.read_text()
    with tuneryd.standalone(tmp_path, DATABASE_URL=postgres.new_database(), **settings(path)) as up:
        assert "is ready at https://" in up.api.output()
        client = secured(up.client, path, check_name=False)
        client.wait(accounting.command(client, "true"))
        assert up.client.refusal(400, "GET", "/v1/files")["code"] == "https_required"

        shutil.copy(renewed, path)
        up.api.wait_for("keeping the old TLS certificate.*is not the key of")
        assert presented(client) == first
        shutil.copy(renewed.with_suffix(".key"), path.with_suffix(".key"))
        until(lambda: presented(client) == renewed.read_text(), timeout=60)

        reloads = up.api.output().count("reloaded the TLS certificate")
        up.api.send(signal.SIGHUP)
        until(lambda: up.api.output().count("reloaded the TLS certificate") > reloads, timeout=60)
        assert secured(up.client, renewed).get("/v1/files")["data"] == []
        assert "shutting down" not in up.api.output()


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        ("absent.key", "cannot read"),
        ("other.key", "is not the key of"),
        ("own.pem", "holds no PEM private key"),
    ],
)
def test_a_useless_key_stops_the_start(tmp_path, key, complaint):
    certificate(tmp_path, "other")
    files = {"TUNERY_TLS_CERT": str(certificate(tmp_path, "own")), "TUNERY_TLS_KEY": str(tmp_path / key)}
    result = tuneryd.run("serve", "--listen", "127.0.0.1:0", **files)
    assert result.returncode == 1 and complaint in result.stderr


def test_the_tunnel_and_forwarding_between_processes_work_under_tls(tmp_path, postgres, s3, hub, scripted):
    path = certificate(tmp_path, "service")
    options = {"HF_ENDPOINT": hub.url, "TUNERY_CLIENT_TIMEOUT_SECONDS": "2", **settings(path)}
    with tuneryd.apart(tmp_path, postgres, s3, **options) as service:
        client = service.client = secured(service.client, path)
        other_api, other = service.another_api()
        profile = scripted.profile(backend="local", node_address="127.0.7.2", network={"ca_file": path})
        with other_api, firewall.behind_firewall([client.url], [hub.url]) as cluster:
            worker = service.new_worker(cluster, profile=profile)
            worker.prefix = cluster.enter
            with worker:
                until(lambda: client.get("/v1/clusters/hpc")["status"] == "online")
                pin(client)
                assert said(secured(other, path)) == "base"
                with scripted.ordered("gate") as gate:
                    stream = held_stream(client, gate)
                    # The service ends this idle connection when the timeout has passed, and nothing else.
                    assert wire.read_to_end(wire.connect(client)) == b""
                assert text_of(stream) == "basebase"
                assert "tunnel to the gateway is down" not in worker.output()
