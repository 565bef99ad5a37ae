"""The pure parts of an environment's first process, and of its network policy."""

import socket
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.environment.init import packets
from orchestrator.environment.init.accounts import account_of
from orchestrator.environment.init.channel import CHUNK, DATA, Channel
from orchestrator.environment.policy import allows, ceiling_of, policy_of, select_policies
from orchestrator.environment.spec import NetworkPolicy
from orchestrator.network.egress_rule import is_public
from orchestrator.options import SandboxOptions

PORTS, ADDRESSES = st.integers(0, 65535), st.binary(min_size=4, max_size=4)


def ones_sum(content):
    content += b"\0" * (len(content) % 2)
    return sum(struct.unpack(f">{len(content) // 2}H", content)) % 0xFFFF


def tcp_sum(raw):
    return ones_sum(bytes(raw[12:20]) + struct.pack(">HH", 6, len(raw) - 20) + bytes(raw[20:]))


def ip(protocol, source, target, content):
    return struct.pack(">BxH5xB2x", 0x45, 20 + len(content), protocol) + source + target + content


@given(ADDRESSES, ADDRESSES, st.binary(min_size=20, max_size=80), PORTS, PORTS)
def test_a_packet_that_is_turned_back_keeps_its_checksum(source, target, segment, one, other):
    raw = ip(6, source, target, segment)
    turned = packets.parse(bytes(packets.turned_back(packets.parse(raw), one, other)))
    assert turned[1:5] == (target, one, source, other)
    assert tcp_sum(turned.raw) == tcp_sum(raw)


@given(st.binary(max_size=90), st.sampled_from([b"", b"\x45", ip(17, b"abcd", b"efgh", bytes(20))]))
def test_any_packet_is_read_or_passed_over(rest, start):
    if packet := packets.parse(start + rest):
        reply = packets.unreachable(packet, packets.REFUSED)
        assert ones_sum(reply[:20]) == ones_sum(reply[20:]) == 0
        if question := packets.question_in(packet):
            assert packets.dns_answer(packet, question, b"wxyz")[12:20] == packet.target + packet.source


PASSWD = [line.split(":") for line in ("root:x:0:0::/root:/bin/sh", "torn", "ann:x:1000:100::/home/ann:/bin/sh")]
GROUPS = [line.split(":") for line in ("users:x:100:", "sudo:x:27:bob,ann")]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("", (0, 0, [0], "/root")),
        ("ann", (1000, 100, [100, 27], "/home/ann")),
        ("1000:sudo", (1000, 27, [27], "/home/ann")),
        ("4321", (4321, 0, [0], "/")),
    ],
)
def test_a_user_is_read_as_docker_reads_it(wanted, found):
    assert account_of(wanted, PASSWD, GROUPS) == found


@pytest.mark.parametrize("wanted", ["bob", "ann:wheel"])
def test_an_unknown_name_is_not_root(wanted):
    with pytest.raises(LookupError, match="the image has no"):
        account_of(wanted, PASSWD, GROUPS)


def test_a_stream_that_nobody_reads_holds_up_no_other():
    sent, (near, far) = [], socket.socketpair()

    def serve(stream, request):
        for number in range(request["pieces"]):
            stream.send(DATA, bytes([number]) * CHUNK)
            sent.append(request["pieces"])

    ours, theirs = Channel(near.sendall, serve, 1), Channel(far.sendall, serve, 2)

    def read(end, channel):
        while received := end.recv(1000):
            channel.feed(received)

    readers = [threading.Thread(target=read, args=pair) for pair in ((near, ours), (far, theirs))]
    with near, far:
        for reader in readers:
            reader.start()
        with ours.open(pieces=200), ours.open(pieces=30) as stream:
            assert [content[0] for _, content in iter(lambda: stream.receive(30), None)] == list(range(30))
            assert sent.count(200) <= 8
        near.shutdown(socket.SHUT_RDWR)
        for reader in readers:
            reader.join()


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("a.example.org", 22, True),
        ("example.org", 443, False),
        ("notexample.org", 443, False),
        ("only.test", 8443, True),
        ("only.test", 443, False),
        ("only.test", None, True),
        ("203.0.113.9", 80, True),
        ("203.0.114.9", 80, False),
        ("mirror", 443, True),
        ("mirror", 22, False),
    ],
)
def test_an_allowlist(host, port, allowed):
    policy = NetworkPolicy("allowlist", ("*.example.org", "only.test:8443", "203.0.113.0/24"))
    assert allows(policy, ["mirror"], host, port) is allowed
    assert not allows(NetworkPolicy("no-network"), ["mirror"], host, port)


@pytest.mark.parametrize(
    "requested",
    [NetworkPolicy("public"), NetworkPolicy("public", ("git.test:22",)), NetworkPolicy("allowlist", ("git.test",))],
)
def test_only_the_options_open_a_privileged_port_for_a_task(requested):
    def find_allowed_ports(**settings):
        policies = select_policies(SandboxOptions(**settings).network, requested)
        return [port for port in (22, 25, 443, 8080) if all(allows(each, [], "git.test", port) for each in policies)]

    assert find_allowed_ports() == [443, 8080]
    assert find_allowed_ports(task_network="public", allow_host="git.test:22") == [22, 443, 8080]
    assert find_allowed_ports(task_network="public", allow_host="other.test:22") == [443, 8080]
    assert find_allowed_ports(allow_host="git.test:22") == [22]
    assert find_allowed_ports(task_network="no-network", allow_host="git.test:22") == []


@given(st.ip_addresses(v=4))
def test_no_private_address_is_public_in_either_spelling(address):
    is_ours = address.is_loopback or address.is_link_local or str(address).startswith(("10.", "192.168."))
    assert is_public(str(address), []) == is_public(f"::ffff:{address}", [])
    assert not is_public(str(address), [] if is_ours else [str(address)])


@pytest.mark.parametrize(
    ("given_options", "default", "ceiling"),
    [
        ({}, "no-network", "public"),
        ({"egress": "closed"}, "no-network", "allowlist"),
        ({"allow_host": "pypi"}, "allowlist", "allowlist"),
        ({"egress": "open", "task_network": "no-network"}, "public", "no-network"),
    ],
)
def test_options_that_close_the_network_close_it_for_task_folders_too(given_options, default, ceiling):
    network = SandboxOptions(**given_options).replace(quiet=True).network
    assert (policy_of(network).mode, ceiling_of(network).mode) == (default, ceiling)
