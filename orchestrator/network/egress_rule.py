"""The ports and addresses that egress may reach. A sandbox's proxy and an environment's router both enforce this."""

from collections.abc import Collection
from ipaddress import ip_address, ip_network

# The ports of an allowed host that names none.
WEB_PORTS = (80, 443)
# The ports of any public host under open egress, as inclusive ranges. The other privileged ports carry SSH, SMTP, SMB
# and DNS, so each needs a host that the options name with it.
OPEN_PORT_RANGES = (*((port, port) for port in WEB_PORTS), (1024, 65535))
CLOSED_NETWORKS = (
    # This host, private and carrier ranges, link-local, benchmarking (which desktop engines use), multicast, reserved.
    *("0.0.0.0/8", "127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("169.254.0.0/16", "192.0.0.0/24", "198.18.0.0/15", "224.0.0.0/3"),
    # Azure's host agent, at a public address.
    "168.63.129.16/32",
    *("::/128", "::1/128", "100::/64", "fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8"),
    # These carry an IPv4 address inside: NAT64, Teredo and 6to4.
    *("64:ff9b::/96", "64:ff9b:1::/48", "2001::/32", "2002::/16"),
)
_PARSED_CLOSED_NETWORKS = tuple(map(ip_network, CLOSED_NETWORKS))


def split_host_entry(entry: str) -> tuple[str, tuple[int, ...]]:
    """Return the name and the allowed ports of an `allow_host` or `mirror` entry, `NAME[:PORT]`."""
    name, _, port = entry.partition(":")
    return name, (int(port),) if port else WEB_PORTS


def is_open_port(port: int) -> bool:
    """Return whether open egress reaches `port` on a host that the options do not name."""
    return any(first <= port <= last for first, last in OPEN_PORT_RANGES)


def is_public(address: str, own_addresses: Collection[str] = ()) -> bool:
    """Return whether `address` is outside `CLOSED_NETWORKS` and is none of this machine's `own_addresses`."""
    parsed = ip_address(address.partition("%")[0])
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return str(parsed) not in own_addresses and not any(parsed in network for network in _PARSED_CLOSED_NETWORKS)
