"""Reads and makes the few IPv4 packets and DNS messages that process 1 deals with. Pure."""

from __future__ import annotations

import struct
from collections import namedtuple

ICMP, TCP, UDP = 1, 6, 17
# Codes of ICMP's "destination unreachable".
REFUSED, PROHIBITED = 3, 13
_SYN, _ACK = 0x02, 0x10
_A = 1
# DNS response codes.
SERVER_FAILURE, NO_SUCH_NAME = 2, 3

# `start` is where the header of TCP or UDP begins.
Packet = namedtuple("Packet", "protocol source source_port target target_port start raw")
Question = namedtuple("Question", "name wants_address raw")


def parse(raw: bytes) -> Packet | None:
    if len(raw) < 20 or raw[0] >> 4 != 4 or (start := (raw[0] & 15) * 4) < 20:
        return None
    protocol = raw[9]
    if protocol in (TCP, UDP) and len(raw) >= start + (20 if protocol == TCP else 8):
        source_port, target_port = struct.unpack_from(">HH", raw, start)
        return Packet(protocol, raw[12:16], source_port, raw[16:20], target_port, start, raw)
    return Packet(0, raw[12:16], 0, raw[16:20], 0, start, raw)


def opens_connection(packet: Packet) -> bool:
    return bool(packet.raw[packet.start + 13] & (_SYN | _ACK) == _SYN)


def turned_back(packet: Packet, source_port: int, target_port: int) -> bytearray:
    """A TCP packet with its addresses swapped and other ports. A checksum is a sum, so only the ports change it."""
    raw, start = bytearray(packet.raw), packet.start
    raw[12:20] = packet.target + packet.source
    struct.pack_into(">HH", raw, start, source_port, target_port)
    change = packet.source_port + packet.target_port - source_port - target_port
    struct.pack_into(">H", raw, start + 16, (struct.unpack_from(">H", raw, start + 16)[0] + change) % 0xFFFF)
    return raw


def checksum(content: bytes) -> bytes:
    return (-int.from_bytes(content + b"\0" * (len(content) % 2), "big") % 0xFFFF).to_bytes(2, "big")


def _reply(packet: Packet, protocol: int, content: bytes) -> bytes:
    front, back = struct.pack(">BxH4xBB", 0x45, 20 + len(content), 64, protocol), packet.target + packet.source
    return bytes(front + checksum(front + back) + back + content)


def unreachable(packet: Packet, code: int) -> bytes:
    kind, quoted = bytes([3, code]), bytes(4) + packet.raw[: packet.start + 8]
    return _reply(packet, ICMP, kind + checksum(kind + quoted) + quoted)


def question_in(packet: Packet) -> Question | None:
    message, labels, position = packet.raw[packet.start + 8 :], [], 12
    while position < min(len(message), 12 + 255) and 0 < (size := message[position]) < 64:
        labels.append(message[position + 1 : position + 1 + size].decode("latin-1").lower())
        position += 1 + size
    if len(message) < position + 5 or message[position]:
        return None
    return Question(".".join(labels), message[position + 1 : position + 3] == bytes([0, _A]), message[: position + 5])


def dns_answer(packet: Packet, question: Question, address: bytes, error_code: int = NO_SUCH_NAME) -> bytes:
    """With an empty `address`, the response has `error_code`."""
    record = struct.pack(">HHHIH4s", 0xC00C, _A, 1, 1, 4, address) if address and question.wants_address else b""
    header = struct.pack(">HHH4x", 0x8180 | (0 if address else error_code), 1, bool(record))
    message = question.raw[:2] + header + question.raw[12:] + record
    return _reply(
        packet, UDP, struct.pack(">HHH2x", packet.target_port, packet.source_port, 8 + len(message)) + message
    )
