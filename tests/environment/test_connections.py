"""How an environment's connections end, and the limits on their number. Every peer is a mock on loopback."""

import queue
import socket
import socketserver
import struct
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from orchestrator import Environment, NetworkPolicy
from orchestrator.environment import router
from orchestrator.environment.environment import Additions
from orchestrator.network.route import Route
from orchestrator.options import SandboxOptions
from orchestrator.waiting import poll
from tests.network.mocks import Listener

CONNECTION_LIMIT = 256
PRELUDE = """
import socket, struct, sys, time
address = sys.argv[1], int(sys.argv[2])
def connect():
    return socket.create_connection(address, 60)
"""


class Peer(socketserver.ThreadingTCPServer):
    """Passes each accepted socket to `handle_connection`, and leaves it open until `close_connections`."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.connections = []
        self.handle_connection = lambda connection: None

    def finish_request(self, request, client_address):
        self.connections.append(request)
        self.handle_connection(request)

    def shutdown_request(self, request):
        pass

    def close_connections(self):
        while self.connections:
            reset_connection(self.connections.pop())


def reset_connection(connection):
    if connection.fileno() != -1:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.fixture(scope="module")
def peer_server():
    with Peer() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def peer(peer_server):
    peer_server.handle_connection = lambda connection: None
    yield peer_server
    peer_server.close_connections()


@pytest.fixture(scope="module")
def unresponsive_port():
    """A port whose accept queue is full, so that the kernel drops each SYN."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        yield server.getsockname()[1]


@pytest.fixture(scope="module")
def environment(base, peer_server, unresponsive_port):
    with Listener() as site:
        ports = {"peer.test": peer_server.port, "site.test": site.port, "unresponsive.test": unresponsive_port}
        options = SandboxOptions(
            quiet=True,
            proxy="none",
            allow_host=list(ports),
            connect_to={host: f"127.0.0.1:{port}" for host, port in ports.items()},
            forward_port=[peer_server.port],
        )
        route = Route("http://model.test", f"http://127.0.0.1:{site.port}", ("GET /models",))
        with Environment(base, options, Additions(routes=[route])) as started:
            yield started


@pytest.fixture(params=["interface", "forwarded_port"])
def address(request, peer):
    return ("peer.test", 80) if request.param == "interface" else ("127.0.0.1", peer.port)


def run_client(environment, address, code):
    result = environment.exec(["python3", "-c", PRELUDE + code, *map(str, address)], timeout=200)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def run_curl(environment, url):
    result = environment.exec(["curl", "-s", "--max-time", "60", url])
    return result.exit_code, result.stdout


@contextmanager
def hold_connections(environment, peer, count):
    code = f"connections = [connect() for _ in range({count})]; time.sleep(600)"
    script = 'python3 -c "$0" peer.test 80 >/dev/null 2>&1 & echo $!'
    process_id = environment.exec(["sh", "-c", script, PRELUDE + code]).stdout
    try:
        assert poll(lambda: len(peer.connections) == count or None, 60)
        yield
    finally:
        environment.exec(f"kill {process_id}")


def test_connections_that_only_the_task_closed_are_released(environment, address):
    start_time = time.time()
    run_client(environment, address, f"for _ in range({CONNECTION_LIMIT + 50}): connect().close()")
    assert run_curl(environment, "http://site.test/") == (0, "ok")
    assert environment.breaches(start_time) == {}


def test_connections_closed_after_a_half_close_are_released(environment, peer):
    code = f"""
connections = [connect() for _ in range({CONNECTION_LIMIT})]
for connection in connections:
    connection.shutdown(socket.SHUT_WR)
time.sleep(1)
"""
    run_client(environment, ("peer.test", 80), code)
    assert run_curl(environment, "http://site.test/") == (0, "ok")


def test_connection_attempts_that_the_task_abandoned_are_released(environment):
    code = f"""
address = socket.gethostbyname(address[0]), address[1]
connections = [socket.socket() for _ in range({CONNECTION_LIMIT})]
for connection in connections:
    connection.setblocking(False)
    connection.connect_ex(address)
time.sleep(2)
"""
    run_client(environment, ("unresponsive.test", 80), code)
    assert run_curl(environment, "http://site.test/") == (0, "ok")


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
def test_half_closed_connection_receives_a_late_response(environment, peer, address, family):
    def respond_late(connection):
        request = read_to_end(connection)
        time.sleep(2)
        connection.sendall(request.upper())
        connection.close()

    peer.handle_connection = respond_late
    prefix = "::ffff:" if family == "AF_INET6" else ""
    code = f"""
connection = socket.socket(socket.{family})
connection.connect(({prefix!r} + socket.gethostbyname(address[0]), address[1]))
connection.sendall(b"request")
connection.shutdown(socket.SHUT_WR)
print(connection.makefile().read())
"""
    assert run_client(environment, address, code) == "REQUEST\n"


def test_data_sent_before_close_reaches_a_slow_peer(environment, peer, address):
    sizes = queue.SimpleQueue()

    def read_late(connection):
        time.sleep(2)
        sizes.put(len(read_to_end(connection)))

    peer.handle_connection = read_late
    run_client(environment, address, "connect().sendall(bytes(6_000_000))")
    assert sizes.get(timeout=60) == 6_000_000


def test_connection_limit_is_reported_and_spares_the_model_and_dns(environment, peer):
    start_time = time.time()
    with hold_connections(environment, peer, CONNECTION_LIMIT):
        assert run_curl(environment, "http://model.test/models") == (0, "ok")
        assert environment.exec(["getent", "hosts", "site.test"]).exit_code == 0
        assert environment.breaches(start_time) == {}
        assert run_curl(environment, "http://site.test/") == (7, "")
    assert environment.breaches(start_time) == {
        "connections": "a connection was refused at the limit of 256 open connections"
    }
    assert [row["status"] for row in environment.audit() if row["host"] == "site.test"][-1] == 503
    assert run_curl(environment, "http://site.test/") == (0, "ok")
    assert environment.breaches(time.time()) == {}


def test_lookup_limit_is_reported_and_spares_the_model_and_connections(base, options, monkeypatch):
    pending_names = []
    resolver_responds = threading.Event()

    def resolve_slowly(name):
        if name == "127.0.0.1":
            return [name]
        pending_names.append(name)
        resolver_responds.wait(120)
        return []

    monkeypatch.setattr(router, "resolve_host", resolve_slowly)
    send_queries = r"""
client = socket.socket(type=socket.SOCK_DGRAM)
server = open("/etc/resolv.conf").read().split()[1], 53
for index in range(256):
    client.sendto(struct.pack(">6H", index, 256, 1, 0, 0, 0) + b"\4n%03d\4slow\4test\0\0\1\0\1" % index, server)
    time.sleep(0.002)
"""
    print_error = """
try:
    socket.gethostbyname(address[0])
except socket.gaierror as error:
    print(error.errno == socket.EAI_AGAIN)
"""
    with ExitStack() as stack:
        site = stack.enter_context(Listener())
        upstream = f"127.0.0.1:{site.port}"
        options = options.replace(
            proxy="none", allow_host=["*.slow.test", "site.test"], connect_to={"site.test": upstream}
        )
        route = Route("http://model.test", f"http://{upstream}", ("GET /models",))
        environment = stack.enter_context(Environment(base, options, Additions(routes=[route])))
        stack.callback(resolver_responds.set)
        run_client(environment, ("", 0), send_queries)
        assert poll(lambda: len(pending_names) == 256 or None, 30)
        assert run_curl(environment, "http://model.test/models") == (0, "ok")
        assert run_curl(environment, "http://site.test/") == (0, "ok")
        assert run_client(environment, ("more.slow.test", 0), print_error) == "True\n"
        assert environment.breaches() == {"lookups": "a DNS query failed at the limit of 256 concurrent lookups"}


@pytest.mark.parametrize(("is_reset", "exit_code"), [(True, 56), (False, 0)])
def test_download_without_a_length_fails_only_if_the_peer_resets(environment, peer, address, is_reset, exit_code):
    def send_body(connection):
        connection.recv(1 << 16)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\npartial")
        if is_reset:
            reset_connection(connection)
        connection.close()

    peer.handle_connection = send_body
    assert run_curl(environment, "http://{}:{}/".format(*address)) == (exit_code, "partial")


def test_peer_receives_the_data_and_then_the_reset_of_a_task(environment, peer, address):
    events = queue.SimpleQueue()

    def record_events(connection):
        try:
            while chunk := connection.recv(100):
                events.put(chunk)
            events.put("end of file")
        except ConnectionResetError:
            events.put("reset")

    peer.handle_connection = record_events
    code = """
connection = connect()
connection.sendall(b"partial")
time.sleep(0.5)
connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
"""
    run_client(environment, address, code)
    assert [events.get(timeout=30) for _ in range(2)] == [b"partial", "reset"]


def test_upload_fails_and_keeps_the_response_if_the_peer_resets(environment, peer, address):
    def reject_upload(connection):
        connection.recv(1)
        connection.sendall(b"too large")
        reset_connection(connection)

    peer.handle_connection = reject_upload
    code = """
connection = connect()
try:
    while True:
        connection.sendall(bytes(1 << 16))
except ConnectionError as error:
    print(type(error).__name__, connection.recv(100))
"""
    assert run_client(environment, address, code) == "ConnectionResetError b'too large'\n"


def test_download_fails_if_a_policy_change_cuts_it(environment, peer):
    peer.handle_connection = lambda connection: connection.sendall(b"HTTP/1.0 200 OK\r\n\r\npartial")
    try:
        result = environment.exec(
            ["curl", "-sN", "--max-time", "60", "http://peer.test/"],
            on_output=lambda *_: environment.set_network(NetworkPolicy("no-network")),
        )
    finally:
        environment.set_network(None)
    assert (result.exit_code, result.stdout) == (56, "partial")
