"""Which hosts an environment may reach. Pure."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

from orchestrator.environment.spec import NetworkPolicy
from orchestrator.network.egress_rule import is_open_port, split_host_entry
from orchestrator.options import Network
from orchestrator.options.hosts import expanded


def _with_ports(hosts: Iterable[str]) -> tuple[str, ...]:
    """Return a `NAME:PORT` entry for each port that the options' `hosts` allow."""
    return tuple(f"{name}:{port}" for name, ports in map(split_host_entry, hosts) for port in ports)


def select_policies(network: Network, requested: NetworkPolicy | None) -> list[NetworkPolicy]:
    """Return the policies that must all allow a connection. `requested` can only narrow what `network` allows."""
    if requested is None:
        return [policy_of(network)]
    if requested.mode == "public":
        # It narrows nothing, so the ports that the options name stay open too.
        return [ceiling_of(network)]
    return [requested, ceiling_of(network)]


def policy_of(network: Network) -> NetworkPolicy:
    """What the options give an environment that asks for nothing."""
    hosts = _with_ports(expanded(network.allow_host))
    if network.egress == "open":
        return NetworkPolicy("public", hosts)
    return NetworkPolicy("allowlist", hosts) if hosts or network.mirror else NetworkPolicy()


def ceiling_of(network: Network) -> NetworkPolicy:
    """The most that the options give one that does ask."""
    return NetworkPolicy(network.task_network, _with_ports(expanded(network.allow_host)))


def _matches(entry: str, host: str, port: int | None) -> bool:
    name, _, wanted = entry.partition(":") if entry.count(":") == 1 else (entry, "", "")
    if wanted and port is not None and wanted != str(port):
        return False
    with suppress(ValueError):
        return ip_address(host) in ip_network(name)
    return host.endswith(name[1:]) if name.startswith("*.") else host == name


def is_mirror(mirrors: Sequence[str], host: str, port: int | None) -> bool:
    return any(_matches(entry, host, port) for entry in _with_ports(mirrors))


def allows(policy: NetworkPolicy, mirrors: Sequence[str], host: str, port: int | None = None) -> bool:
    """`host` is a name or an address. With no `port`: whether the name may be looked up."""
    if policy.mode == "no-network":
        return False
    if policy.mode == "public" and (port is None or is_open_port(port)):
        return True
    return is_mirror(mirrors, host, port) or any(_matches(entry, host, port) for entry in policy.hosts)
