"""Plain sockets to a service that a test started, for what an HTTP client would not do."""

import http.client
import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit


def connect(client, receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(120)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(client.url).port))
    return connection


def head(client, method, path, **headers):
    lines = [f"{method} {path} HTTP/1.1", "Host: test", f"Authorization: Bearer {client.key}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read() or "null")


def read_to_end(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return bytes(received)


FORM = "multipart/form-data; boundary=cut"
FORM_START = (
    b'--cut\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'
    b'--cut\r\nContent-Disposition: form-data; name="file"; filename="data"\r\n\r\n'
)
FORM_END = b"\r\n--cut--\r\n"


def begin_upload(client, size):
    """A connection on which `size` bytes and FORM_END remain to be sent."""
    connection, length = connect(client), len(FORM_START) + size + len(FORM_END)
    connection.sendall(
        head(client, "POST", "/v1/files", content_type=FORM, content_length=length) + FORM_START
    )
    return connection
