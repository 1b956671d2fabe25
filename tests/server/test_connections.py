import json
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import serving
from serving import chat, metric, wait_for

TIMEOUT = 0.5
SOONER_THAN_KEEP_ALIVE = 60
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def running():
    with serving.start(client_timeout=TIMEOUT, max_body_bytes=1000) as server:
        yield server


@pytest.fixture
def client(running):
    with socket.socket() as connection:
        connection.settimeout(SOONER_THAN_KEEP_ALIVE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", urlsplit(running.url).port))
        yield connection


def post(length):
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def read_until(client, ending):
    data = b""
    while not data.endswith(ending):
        more = client.recv(4096)
        assert more
        data += more
    return data


def is_closed(client):
    with suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("answered", "then"),
    [(b"", b""), (b"", HEALTH[:20]), (HEALTH, HEALTH[:20]), (post(2000), b"the start of a refused body")],
    ids=["nothing", "half a header", "half a second request", "half a refused body"],
)
def test_a_connection_that_falls_silent_is_closed(client, answered, then):
    if answered:
        client.sendall(answered)
        read_until(client, b"}")
    client.sendall(then)
    assert is_closed(client)


def test_headers_that_trickle_do_not_hold_a_connection(client):
    client.sendall(HEALTH[:-2] + b"Long: ")
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            client.sendall(b"a")
            time.sleep(0.05)


def test_a_client_may_wait_longer_than_the_limit_for_an_answer_and_between_requests(running, client):
    body = json.dumps(chat(max_tokens=2)).encode()
    with serving.stalled(running):
        client.sendall(post(len(body)) + body)
        time.sleep(3 * TIMEOUT)
    assert b"200 OK" in read_until(client, b"}}")
    time.sleep(3 * TIMEOUT)
    client.sendall(HEALTH)
    assert b"200 OK" in read_until(client, b"}")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_holds_its_place_and_then_loses_it_and_its_connection(running, client, stream):
    connections, left = running._http.server_state.connections, metric(running, "requests_total", status="499")
    wait_for(lambda: any(each.client == client.getsockname() for each in connections.copy()))
    (own,) = (each for each in connections.copy() if each.client == client.getsockname())
    assert own.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    own.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    places, lost = [], own.connection_lost
    own.connection_lost = lambda error: places.append(metric(running, "responses_queued")) or lost(error)
    body = json.dumps(chat(stream=stream, min_tokens=200, max_tokens=200, logprobs=True, top_logprobs=20)).encode()
    client.sendall(post(len(body)) + body)
    wait_for(lambda: own not in connections)
    serving.wait_until_whole(running)
    assert (places, metric(running, "requests_total", status="499")) == ([1], left + 1)
