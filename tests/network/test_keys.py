"""A key is good for model calls only."""

import logging
import subprocess
import threading
import time
from datetime import datetime

import pytest
import requests

from orchestrator.errors import InputError, SandboxDied
from orchestrator.network.certificates import issue, read_authorities
from orchestrator.network.gateway.api import cookie
from orchestrator.network.gateway.wire import SILENCE_SECONDS
from orchestrator.network.route import Route, TokenExchange
from orchestrator.network.topology import Topology
from orchestrator.ouroboros.options import Options
from orchestrator.waiting import poll
from tests.network.mocks import PORT, Provider, curl, files_with, sandbox

CANARY = "canary-93be"
ONE, TWO = "https://api.one.test", "https://api.two.test"
ROUTES = [
    Route(ONE, ONE, ("POST /v1/chat", "GET /v1/models/*"), {"Authorization": f"Bearer {CANARY}-one"}),
    Route(TWO, TWO, ("POST /v1/messages",), {"x-api-key": f"{CANARY}-two"}),
]
CHAT = f"{ONE}/v1/chat"


@pytest.fixture(scope="module")
def shared(tmp_path_factory, uses_engine):
    folder = tmp_path_factory.mktemp("keys")
    with (
        Provider(["api.one.test", "api.two.test"], folder) as provider,
        sandbox(Options(home=folder / "home"), ROUTES, **provider.options) as box,
    ):
        yield box, provider


@pytest.fixture
def box(shared):
    return shared[0]


@pytest.fixture
def mock(shared):
    shared[1].seen.clear()
    vars(shared[1]).pop("answer", None)
    return shared[1]


@pytest.mark.parametrize(
    "call",
    [
        "GET /v1/key",
        "POST /v1/keys",
        "POST /v1/files",
        "GET /v1/organization/users",
        "GET /v1/chat",
        "DELETE /v1/models/m",
        "post /v1/chat",
        "POST /v1/messages",
        "POST /v1/chat/",
        "POST /v1/chat;x",
        "POST /V1/CHAT",
        "POST //v1/chat",
        "POST /v1/chat/../keys",
        "POST /v1/keys/../chat",
        "POST /v1/keys?/v1/chat",
        "POST /v1/chat%3f/../keys",
        "GET /v1/models/..",
        "GET /v1/models/%2e%2e",
        "GET /v1/models/m%2f..%2f..%2fkey",
        "GET /v1/models/m\\..\\..\\key",
        "POST https://api.one.test/v1/keys",
        "POST https://elsewhere.test/v1/chat",
        "CONNECT api.one.test:443",
    ],
)
def test_other_routes_methods_and_path_tricks_are_refused(box, mock, call):
    method, target = call.split()
    assert curl(box, "-X", method, "--request-target", target, ONE)[0] == 403
    assert mock.seen == []


def test_a_key_goes_to_its_own_host_whatever_the_tls_name_or_host_header(box, mock):
    assert curl(box, "-d", "", "-H", "Host: elsewhere.test", CHAT)[0] == 403
    assert curl(box, "-d", "", "-H", "Host: api.two.test:1", f"{ONE}/v1/messages")[0] == 200
    assert curl(box, "-d", "", "-H", "Host: elsewhere.test", "--request-target", CHAT, TWO)[0] == 200
    assert [(c.headers["Host"], c.target, c.headers["Authorization"], c.headers["x-api-key"]) for c in mock.seen] == [
        ("api.two.test", "/v1/messages", None, f"{CANARY}-two"),
        ("api.one.test", "/v1/chat", f"Bearer {CANARY}-one", None),
    ]


def test_headers_that_override_the_method_or_path_are_dropped(box, mock):
    names = ["X-HTTP-Method-Override", "X-Method-Override", "X-Original-URL", "X-Forwarded-Host"]
    assert curl(box, "-d", "", *(f"-H{name}: x" for name in names), CHAT)[0] == 200
    assert [name for name in names if name in mock.seen[0].headers] == []


@pytest.mark.parametrize("location", ["/v1/keys", f"{TWO}/v1/keys", "https://elsewhere.test/v1/chat"])
def test_a_key_follows_no_redirect(box, mock, location):
    mock.answer = lambda handler: handler.reply(307, b"", {"Location": location})
    assert curl(box, "-d", "", CHAT)[0] == 307
    curl(box, "-d", "", "--location-trusted", CHAT)
    assert [call.target for call in mock.seen] == ["/v1/chat"] * 2
    assert poll(lambda: box.audit()[-1]["refused"] or None, 10)


@pytest.mark.parametrize("status", [200, 403])
def test_a_key_echoed_in_a_response_header_is_hidden(box, mock, status):
    mock.answer = lambda handler: handler.reply(status, b"", {"X-Debug": f"got {handler.headers['Authorization']}."})
    reply = curl(box, "-i", "-d", "", CHAT)[1]
    assert "X-Debug: got Bearer [hidden]." in reply
    assert CANARY not in reply


def test_a_rejection_that_quotes_the_key_is_not_passed_on(box, mock):
    mock.answer = lambda handler: handler.reply(401, {"error": f"bad key {handler.headers['Authorization']}"})
    status, body = curl(box, "-i", "-d", "", CHAT)
    assert (status, CANARY in body, "rejected the key" in body) == (401, False, True)


def test_keys_with_braces_arrive_as_written(options, provider):
    keys = ["{env.HOME}-key", "only-closing}", "{only-opening", "a\\{b\\}c{}{{d}}", "back\\}slash", "k{http.vars.call}"]
    routes = [Route(ONE, ONE, (f"GET /{n}",), {"x-api-key": key}) for n, key in enumerate(keys)]
    provider.answer = lambda handler: handler.reply(headers={"X-Echo": handler.headers["x-api-key"]})
    with sandbox(options, routes, **provider.options) as box:
        replies = [curl(box, "-i", f"{ONE}/{n}")[1] for n in range(len(keys))]
    assert [call.headers["x-api-key"] for call in provider.seen] == keys
    assert all("X-Echo: [hidden]\r\n" in reply for reply in replies)


@pytest.mark.parametrize("fault", ["unknown authority", "another name"])
def test_a_provider_with_a_bad_certificate_gets_nothing(options, provider, fault):
    host = "api.one.test" if fault == "unknown authority" else "api.three.test"
    settings = {"connect_to": {host: f"127.0.0.1:{provider.port}"}}
    if fault == "another name":
        settings["ca_file"] = provider.options["ca_file"]
    url = f"https://{host}"
    routes = [
        Route(url, url, ("POST /key",), {"x-api-key": CANARY}),
        Route(url, url, ("POST /token",), exchange=TokenExchange(f"{url}/oauth", {"Authorization": CANARY})),
    ]
    with sandbox(options, routes, **settings) as box:
        replies = [curl(box, "-d", "", f"{url}/{path}") for path in ("key", "token")]
    cause = "--ca-file" if fault == "unknown authority" else f"not valid for '{host}'"
    assert [(status, cause in body) for status, body in replies] == [(502, True)] * 2
    assert provider.seen == []


def test_the_audit_has_each_call_and_no_key_query_or_body(box, mock):
    before = time.time()
    mock.answer = lambda handler: handler.reply(403, b"12345")
    curl(box, "-d", "private", f"{ONE}/v1/chat?private")
    curl(box, f"{ONE}/v1/key?private")
    curl(box, "--request-target", "http://me:private@plain.test/page?private", "http://plain.test/")
    poll(lambda: box.audit()[-1]["host"] == "plain.test" or None, 10)
    rows = box.audit()[-3:]
    assert "private" not in repr(rows) + box.handle.containers["gateway"].logs().decode()
    assert [(row["method"], row["host"], row["path"], row["status"], row["refused"]) for row in rows] == [
        ("POST", "api.one.test", "/v1/chat", 403, False),
        ("GET", "api.one.test", "/v1/key", 403, True),
        ("GET", "plain.test", "/page", 403, True),
    ]
    assert rows[0]["bytes"] == 5
    assert abs(datetime.fromisoformat(rows[0]["time"]).timestamp() - before) < 600


def test_a_sandbox_gets_neither_the_key_nor_the_api_of_another(options, box, mock):
    """Even with the other's published port forwarded in, which no default does."""
    with sandbox(options, forward_port=[box.port]) as other:
        assert curl(other, "-d", "", CHAT)[0] == 403
        door = f"http://127.0.0.1:{box.port}"
        assert curl(other, "-d", "", "-H", "Host: api.one.test", f"{door}/v1/chat")[0] == 401
        assert curl(other, f"{door}/{other.handle.record.token}/")[0] == 401
        assert curl(other, "-b", cookie(other.handle.record.token), door)[0] == 401
        assert curl(other, f"{box.base_url}/")[0] == 200
        assert other.exec("ls /sys/class/net/*/device; cat /proc/net/route | wc -l").stdout.strip() in ("0", "1")
    assert mock.seen == []


def test_chunks_arrive_as_sent_and_silence_cuts_nothing_off(box, mock):
    first_arrived = threading.Event()

    def answer(handler):
        time.sleep(1)
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\nfirst\n")
        handler.wfile.write(b"second\n" if first_arrived.wait(15) else b"held back\n")

    mock.answer = answer
    box.exec(f"curl -sN -d '' {CHAT} >/data/stream 2>&1 &")
    assert poll(lambda: box.handle.data.read("stream", 99) or None, 30) == b"first\n"
    time.sleep(2.5)
    first_arrived.set()
    assert poll(lambda: box.handle.data.read("stream", 99) == b"first\nsecond\n" or None, 10)


def test_a_model_call_may_take_longer_than_the_server_waits_for_it():
    topology = Topology(PORT, ROUTES)
    assert SILENCE_SECONDS > 2700
    assert [word for relay in topology.sandbox_relays() for word in relay if word.startswith("-T")] == []


def test_five_megabytes_pass_whole_both_ways(box, mock):
    mock.answer = lambda handler: handler.reply(body=mock.seen[-1].body)
    done = box.exec(f"head -c 5000000 /dev/urandom >/tmp/in; curl -s --data-binary @/tmp/in {CHAT} | cmp - /tmp/in")
    assert (done.exit_code, len(mock.seen[0].body)) == (0, 5_000_000)


def test_keys_are_in_no_log_error_argument_inspection_or_export(options, provider, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    exchange = TokenExchange("https://auth.one.test/oauth", {"Authorization": f"Basic {CANARY}"})
    routes = [*ROUTES, Route(ONE, ONE, ("POST /traded",), exchange=exchange)]
    provider.answer = lambda handler: handler.reply(body={"tok": f"{CANARY}-token"} if "oauth" in handler.path else {})
    with sandbox(options, routes, log_dir=tmp_path / "logs", **provider.options) as box:
        for url in CHAT, f"{TWO}/v1/messages", f"{ONE}/traded":
            assert curl(box, "-d", "", url)[0] == 200
        # A call that fails makes the gateway log an error.
        provider.answer = lambda handler: None
        assert curl(box, "-d", "", f"{TWO}/v1/messages")[0] == 502
        assert files_with(box, [CANARY]) == []
        api, found = box.handle.engine.api, {}
        for role, container in box.handle.containers.items():
            found[f"{role} inspect"] = repr(api.inspect_container(container.name))
            found[f"{role} log"] = container.logs().decode()
            listing = container.exec(["sh", "-c", "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ"], None, 20, 1 << 20)
            found[f"{role} processes"] = listing[1].decode()
        assert "gateway" in found["gateway processes"]
        with subprocess.Popen(["grep", "-acF", CANARY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as grep:
            for role in "sandbox", "gateway":
                grep.stdin.writelines(api.export(box.handle.containers[role].name))
            assert grep.communicate()[0] == b"0\n"
        found |= {str(path): repr(path.read_bytes()) for path in options.home.rglob("*") if path.is_file()}
        box.handle.containers["gateway"].terminate()
        box.handle.containers["gateway"].wait(20)
        with pytest.raises(SandboxDied) as death:
            box.check()
    found |= {str(path): path.read_text() for path in (tmp_path / "logs").rglob("*.*")}
    found |= {"error": f"{death.value} {vars(death.value)}", "debug log": caplog.text, "spec": repr(box.spec)}
    assert [where for where, text in found.items() if CANARY in text] == []
    assert all(CANARY in str(call.headers) for call in provider.seen)


def test_the_api_needs_the_token(box):
    with requests.Session() as session:
        session.trust_env = False
        assert session.get(f"http://127.0.0.1:{box.port}/").status_code == 401
        assert session.get(f"{box.base_url}/").status_code == 200


def test_only_certificates_are_taken_from_a_ca_file(tmp_path):
    made, path = issue(["a.test"]), tmp_path / "ca.pem"
    path.write_text("\ufeff" + made.server_key + made.authority, newline="\r\n")
    assert read_authorities(path) == made.authority.encode()
    path.write_text(made.server_key)
    with pytest.raises(InputError, match="holds no readable certificate"):
        read_authorities(path)
