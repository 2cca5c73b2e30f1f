"""Starts `opgraph serve` on loopback, and talks to it in plain HTTP."""

import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse

import numpy as np
from commands import child_environment
from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
PATIENCE = 120  # seconds, after which a test fails rather than hangs


class Served:
    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert line.startswith(f"listening on http://{HOST}:"), process.communicate()
        self.port = int(line.rpartition(":")[2])
        self.address, self.lines = f"{HOST}:{self.port}", []

    def until_ready(self):
        for line in self.process.stdout:
            if line == "ready\n":
                return self
            self.lines.append(line.rstrip())
        raise AssertionError(self.process.stderr.read())

    def call(self, method, path, body=None, headers=None):
        """The status, and the JSON or else the text."""
        with closing(HTTPConnection(HOST, self.port, PATIENCE)) as connection:
            connection.request(method, path, body, headers or {})
            return _read(connection.getresponse())

    def infer(self, model, body, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        return self.call("POST", f"/v2/models/{model}/infer", body, headers)

    def begin(self, model, body, length=None, more=""):
        """A socket on which a request's head and `body` have been sent. `length` is the one to announce."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        size = "" if "chunked" in more else f"Content-Length: {length or len(body)}\r\n"
        connection = self.connect()
        connection.sendall(head("POST", f"/v2/models/{model}/infer", size + more) + body)
        return connection

    def connect(self):
        return socket.create_connection((HOST, self.port), PATIENCE)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def until(self, name, value, **labels):
        deadline = time.monotonic() + PATIENCE
        while (found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {found}"
            time.sleep(0.02)


@contextmanager
def serving(*arguments):
    """A server that is live. Unless the test has ended it, it must exit with 0, and have logged nothing."""
    command = [sys.executable, "-m", "opgraph", "serve", "--port", "0", "--no-tune", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=child_environment(), **pipes) as process:
        try:
            yield Served(process)
            if process.returncode is None:
                process.terminate()
                assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


def head(method, path, headers=""):
    """A request up to its body, with the Host header that HTTP/1.1 requires."""
    return f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\n{headers}\r\n".encode()


def answer(connection):
    """The status and JSON that come on a socket, which is then closed."""
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return _read(response)


def _read(response):
    text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text, parse_constant=_refuse) if is_json else text


def _refuse(word):
    raise AssertionError(f"{word} is not JSON")


def tensor(name, datatype, data, **changes):
    return {"name": name, "datatype": datatype, "shape": np.shape(data), "data": data} | changes


def write_graph(folder, name, sizes, *lines):
    (path := folder / f"{name}.og").write_text(
        "\n".join(["opgraph 1", f"graph {name}({sizes}) {{", *lines, "}"])
    )
    return path
