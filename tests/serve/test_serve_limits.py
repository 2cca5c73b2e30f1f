"""The queue of a real server. It never runs a batch that is not full, so each test decides what waits."""

import gzip
import json
import re
import signal
from contextlib import ExitStack

import pytest
from servers import PATIENCE, answer, head, serving, tensor, write_graph

from runtime.serve.connection import Connection

WAITING = ("--max-delay", "60000", "--dim", "N=1..3", "--device", "cpu")
QUEUED, HELD = "opgraph_queue_requests", "opgraph_queue_bytes"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lines = "input ids: i64[N]", "param rows: i32[3] = [10, 20, 30]", "output y = gather(rows, ids)"
    wide = "input ids: i64[N]", "output y = reshape(ids, [N, 1]) |> expand([N, 1000000])"
    return write_graph(folder, "lookup", "N=1", *lines), write_graph(folder, "wide", "N=1", *wide)


@pytest.fixture(scope="module")
def shared(models):
    limits = "--max-queue", "4", "--max-queue-bytes", "150K", "--max-request-bytes", "100K"
    with serving(*models, *WAITING, *limits) as served:
        yield served.until_ready()


@pytest.fixture
def server(shared):
    """Each test must leave nothing in the queue."""
    yield shared
    shared.until(QUEUED, 0)
    assert shared.metric(HELD) == 0


def ids(*values):
    return {"inputs": [tensor("ids", "INT64", values)]}


def values(result):
    status, document = result
    assert status == 200, document
    return document["outputs"][0]["data"]


def test_waiting_requests_run_as_one_batch_that_a_bad_one_does_not_spoil(server):
    before = server.metric("opgraph_batch_size_count"), server.metric("opgraph_batch_size_sum")
    first = server.begin("lookup", ids(2, 0))
    server.until(QUEUED, 1)
    assert server.infer("lookup", ids(3))[0] == 400
    assert values(server.infer("lookup", ids(1))) == [20]
    assert values(answer(first)) == [30, 10]
    assert server.metric("opgraph_batch_size_count") == before[0] + 1
    assert server.metric("opgraph_batch_size_sum") == before[1] + 3


def test_the_request_of_a_client_that_left_is_not_run(server):
    rows = server.metric("opgraph_batch_size_sum")
    with server.begin("lookup", json.dumps(ids(0, 0)).encode().ljust(90_000)):
        server.until(HELD, 90_000 + 2 * 8 + 2 * 4)
    server.call("GET", "/v2")  # by its answer, the server has seen the other connection close
    assert values(server.infer("lookup", ids(1))) == [20]
    assert server.metric("opgraph_batch_size_sum") == rows + 1


def test_a_large_body_is_refused_before_it_is_sent(server):
    status, document = answer(server.begin("lookup", b"", length=2**40))
    assert status == 413 and "102400 bytes (--max-request-bytes)" in document["error"]


def test_a_chunked_body_is_taken_up_to_the_limit(server):
    assert values(server.infer("lookup", iter(json.dumps(ids(0, 1, 2)).encode().partition(b":")))) == [
        10,
        20,
        30,
    ]
    unfinished = server.begin(
        "lookup", b"8000\r\n%s\r\n" % bytes(0x8000) * 4, more="Transfer-Encoding: chunked\r\n"
    )
    assert answer(unfinished)[0] == 413


def test_a_small_body_may_not_inflate_past_the_limit(server):
    status, document = server.infer("lookup", gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"})
    assert status == 413 and "inflated" in document["error"]


def test_bodies_that_are_still_arriving_fill_the_queue_until_their_clients_leave(server):
    before = server.metric("opgraph_requests_total", code="499")
    with ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(server.begin("lookup", b"{", length=100_000))
        server.until(HELD, 4)
        status, document = server.infer("lookup", ids(0, 1, 2))
        assert status == 429 and "--max-queue)" in document["error"]
        assert server.call("GET", "/v2/health/ready")[0] == 200
    server.until("opgraph_requests_total", before + 4, code="499")
    assert values(server.infer("lookup", ids(0, 1, 2))) == [10, 20, 30]


def test_the_queues_bytes_count_bodies_and_outputs(server):
    with server.begin("lookup", bytes(90_000), length=100_000):
        server.until(HELD, 90_000)
        status, document = answer(server.begin("lookup", b"", length=90_000))
        assert status == 429 and "--max-queue-bytes" in document["error"]
        assert server.infer("wide", ids(0, 1, 2))[0] == 429
        assert values(server.infer("lookup", ids(0, 1, 2))) == [10, 20, 30]


def test_endless_headers_are_refused(server):
    with server.connect() as connection:
        connection.sendall(head("GET", "/v2", "Cookie: ").rstrip().ljust(2**16 + 1, b"x"))
        status, text = answer(connection)
        assert status == 400 and "headers are larger than 65536 bytes" in text


def test_pipelined_requests_are_answered_in_turn(server):
    with server.connect() as connection:
        last = head("GET", "/v2/health/ready", "Connection: close\r\n")
        connection.sendall(head("GET", "/v2/health/live") * 2 + last)
        answers = b"".join(iter(lambda: connection.recv(4096), b""))
    assert re.findall(rb'{"(\w+)":true}', answers) == [b"live", b"live", b"ready"]


def test_uvicorn_has_every_method_that_the_connection_overrides():
    """They are not its public API. If one were renamed, ours would silently never run."""
    overrides = {name for name in vars(Connection) if not name.startswith("_")}
    assert "on_response_complete" in overrides
    assert overrides <= set(dir(Connection.__base__))


def test_stalled_clients_are_cut_off_but_not_one_that_waits_for_its_answer(models):
    with serving(*models, *WAITING, "--timeout", "2") as server, ExitStack() as stack:
        waiting = server.until_ready().begin("lookup", ids(2))
        stalled = [server.connect(), server.connect(), server.begin("lookup", b"{", length=9)]
        stalled[1].sendall(b"POST /v2/mod")
        stack.enter_context(server.begin("wide", ids(0, 1, 2) | {"parameters": {"binary_data_output": True}}))
        for connection in map(stack.enter_context, stalled):
            assert connection.recv(1) == b""
        server.until("opgraph_requests_total", 1, model="wide", code="200")
        server.until(QUEUED, 1)  # so the 24 MB that were never read have gone
        assert values(server.infer("lookup", ids(0, 0))) == [10, 10]
        assert values(answer(waiting)) == [30]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_finishes_what_was_accepted(number, models):
    with serving(models[0], *WAITING) as server:
        body = json.dumps(ids(0, 1)).encode()
        idle, waiting = server.until_ready().connect(), server.begin("lookup", ids(2))
        arriving = server.begin("lookup", body[:9], length=len(body))
        server.until(QUEUED, 2)
        server.process.send_signal(number)
        with idle:
            assert idle.recv(1) == b""
        arriving.sendall(body[9:])
        assert (values(answer(waiting)), values(answer(arriving))) == ([30], [10, 20])
        assert (server.process.communicate(timeout=PATIENCE)[1], server.process.returncode) == ("", 0)


def test_a_second_signal_does_not_wait_for_them(models):
    with serving(models[0], *WAITING) as server:
        with server.until_ready().connect() as idle, server.begin("lookup", ids(2)) as waiting:
            server.until(QUEUED, 1)
            server.process.terminate()
            assert idle.recv(1) == b""
            server.process.terminate()
            assert waiting.recv(1) == b""
        assert (server.process.communicate(timeout=PATIENCE)[1], server.process.returncode) == ("", 130)
