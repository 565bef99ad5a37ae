"""Hostile answers from a server."""

import contextlib
import itertools
import socket
import threading
import time

import pytest

from orchestrator.errors import LimitExceeded, SandboxUnreachable
from orchestrator.files.untrusted_json import parse_json
from orchestrator.sandbox.http import Client

OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.contextmanager
def answering(*answers, pause=0):
    """A call to a server that sends each connection one of `answers`, piece by piece."""

    def serve():
        for pieces in answers:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.recv(1 << 16)
                for piece in pieces:
                    connection.sendall(piece)
                    time.sleep(pause)
            served.release()

    def call(timeout=30):
        reply = client.request(f"127.0.0.1:{listener.getsockname()[1]}", "GET", "/", None, timeout)
        served.acquire()
        return reply

    served = threading.Semaphore(0)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(Client("token")) as client:
        threading.Thread(target=serve, daemon=True).start()
        yield call


def endless(first, again):
    return itertools.chain([first], itertools.repeat(again))


@pytest.mark.parametrize(
    "pieces",
    [
        endless(OK + b"\r\n", b"x"),
        endless(OK + b"X: ", b"x"),
        endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"X: y\r\n"),
        endless(b"", b""),
    ],
    ids=["body", "header", "continue", "trailer", "silence"],
)
def test_a_reply_that_trickles_for_ever_ends_at_the_deadline(pieces):
    with (
        answering(itertools.islice(pieces, 3000), pause=0.01) as call,
        pytest.raises(SandboxUnreachable, match="Timeout"),
    ):
        call(0.2)


def test_a_reply_that_gushes_is_cut_off():
    with answering(endless(OK + b"\r\n", bytes(1 << 20))) as call, pytest.raises(LimitExceeded):
        call()


@pytest.mark.parametrize("answer", [OK + b"Content-Length: 9\r\n\r\n{}", b"\xff\x00garbage\r\n\r\n", b""])
def test_a_torn_reply_is_no_answer(answer):
    with answering([answer]) as call, pytest.raises(SandboxUnreachable):
        call()


def test_redirects_are_not_followed_and_nothing_is_unpacked():
    answer = b"HTTP/1.1 302 Found\r\nLocation: /other\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\nzz"
    with answering([answer]) as call:
        reply = call()
    assert (reply.status, reply.body) == (302, b"zz")


def test_a_kept_connection_that_was_closed_is_not_used_again():
    with answering(*[[OK + b"Content-Length: 1\r\n\r\n" + body] for body in (b"1", b"2")]) as call:
        assert [call().body, call().body] == [b"1", b"2"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (b"[NaN, -Infinity, 1e999, 1.5]", [None, None, None, 1.5]),
        (rb'{"\ud800": "\ud83d\ude00 \uDC00"}', {"?": "\U0001f600 ?"}),
        (b"[" * 500 + b"]" * 500, None),
        (b"[" * 100_000, None),
        (b"9" * 5000, None),
    ],
    ids=["not finite", "half a character", "deep", "deeper than the stack", "long number"],
)
def test_json_that_could_not_be_written_out_again_is_tamed(text, value):
    assert parse_json(text) == value


def test_json_that_would_swell_in_memory_is_refused():
    with pytest.raises(LimitExceeded):
        parse_json(b"[" + b"[]," * 3_000_000 + b"0]")
