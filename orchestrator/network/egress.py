"""What a sandbox may reach beside its routes, and the configuration of the Squid that enforces it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any
from urllib.parse import quote

from orchestrator.network.audit import EGRESS
from orchestrator.network.egress_rule import CLOSED_NETWORKS, OPEN_PORT_RANGES, is_public, split_host_entry
from orchestrator.network.topology import SQUID, Topology
from orchestrator.options import Network
from orchestrator.options.hosts import expanded


def policy(network: Network) -> dict[str, Any]:
    """What a sandbox can reach beside its providers, for an attestation or a manifest. It holds no secret."""
    return {
        "mode": "allow" if network.egress == "closed" and network.allow_host else network.egress,
        "hosts": expanded(network.allow_host),
        "forwarded_ports": sorted(set(network.forward_port)),
        "web_search": network.allows_web_search,
    }


def proxy_variables(topology: Topology, env: Mapping[str, str]) -> dict[str, str]:
    """Send all but loopback and the routes to the sandbox's proxy port, unless `env` names a proxy of its own."""

    def given(name: str) -> str:
        return env.get(name) or env.get(name.upper(), "")

    values = {name: given(name) or f"http://127.0.0.1:{topology.proxy_port}" for name in ("http_proxy", "https_proxy")}
    direct = ["localhost", "127.0.0.1", "0.0.0.0", "::1", *topology.loopback_names, given("no_proxy")]
    values["no_proxy"] = ",".join(filter(None, direct))
    return values | {name.upper(): value for name, value in values.items()}


def own_addresses(proc: Path = Path("/proc/net")) -> list[str]:
    """The addresses of this machine's interfaces, which may be public ones. Only Linux lists them."""
    found: list[str] = []
    with suppress(OSError):
        found += re.findall(r"([\d.]+)\n\s+/32 host LOCAL", (proc / "fib_trie").read_text())
        found += [str(IPv6Address(int(row[:32], 16))) for row in (proc / "if_inet6").read_text().splitlines()]
    return sorted(set(found))


def _pattern(name: str) -> str:
    return "^" + name.replace(".", "[.]").replace("*", "[a-z0-9_.-]+") + "$"


def _named(hosts: Iterable[str]) -> list[str]:
    """Rules for `wanted`. With -n an address never passes as the name that its owner has given it."""
    lines = []
    for index, host in enumerate(hosts):
        name, ports = split_host_entry(host)
        lines += [
            f"acl name{index} dstdom_regex -n -i {_pattern(name)}",
            f"acl port{index} port {' '.join(map(str, ports))}",
            f"acl wanted all-of name{index} port{index}",
        ]
    return lines


def _parent(topology: Topology) -> list[str]:
    if not (proxy := topology.company_proxy):
        return []
    login = f" login={quote(proxy.login, safe=':')}" if proxy.login else ""
    hop = topology.proxy_hop
    lines = [f"cache_peer {hop.host} parent {hop.port} 0 no-query no-digest no-netdb-exchange default{login}"]
    if names := [name for entry in proxy.exempt if re.fullmatch(r"[a-z0-9_.-]+", name := entry.lstrip("*."))]:
        lines += [f"acl exempt dstdom_regex -n -i {_pattern(name)} {_pattern('*.' + name)}" for name in names]
        lines.append("always_direct allow exempt")
    return [*lines, "never_direct allow all"]


def squid_config(network: Network, topology: Topology, own: Iterable[str]) -> str:
    """`own` are the host's addresses. The text may hold the password of a company's proxy."""
    public = filter(is_public, own)
    open_ports = " ".join(f"{first}-{last}" for first, last in OPEN_PORT_RANGES)
    lines = [
        f"http_port {SQUID}",
        *_named(expanded(network.allow_host)),
        *([f"acl web port {open_ports}", "acl wanted all-of web"] if network.egress == "open" else []),
        *(f"acl closed dst {addresses}" for addresses in (*CLOSED_NETWORKS, *public)),
        "acl spoken proto HTTP HTTPS",
        "http_access deny manager",
        "http_access deny !CONNECT !spoken",
        # Names come first: looking up one that is not allowed would carry data out through DNS.
        "http_access deny !wanted",
        "http_access deny closed",
        "http_access allow all",
        *_parent(topology),
        f"logformat audit {EGRESS} %ts.%03tu %Ss %>Hs %<st %#rm %ru",
        "acl request_made has request",
        "access_log stdio:/dev/stdout logformat=audit request_made",
        *("cache deny all", "cache_mem 0", "cache_log /dev/null", "pid_filename none", "netdb_filename none"),
        *("pinger_enable off", "max_filedescriptors 4096", "shutdown_lifetime 0 seconds", "read_timeout 1 day"),
        *("visible_hostname sandbox-egress", "forwarded_for delete", "httpd_suppress_version_string on"),
    ]
    return "\n".join(lines) + "\n"
