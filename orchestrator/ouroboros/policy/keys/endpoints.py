"""Turns a base URL into the address that a sandbox calls and the one that the gateway dials."""

import hashlib
import ipaddress
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from orchestrator.errors import SettingsError

# Every name that the gateway answers to is the sandbox's own loopback, where the server, its host service
# and the egress proxy already listen on these.
RESERVED_PORTS = frozenset({8765, 8767, 3128})
_DEFAULT_PORTS = {"http": 80, "https": 443}
_PRIVATE_SUFFIXES = (".internal", ".local", ".localhost", ".lan", ".home.arpa")
_DNS_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*(?![0-9]+$|0x)[a-z0-9_-]{1,63}")
_PATH = re.compile(r"(/(?!\.\.?(/|$))[A-Za-z0-9._~:@+=,-]+)*")


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    host: str
    port: int
    path: str

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + ("" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}")

    @property
    def url(self) -> str:
        return self.origin + self.path

    @property
    def usable_inside(self) -> bool:
        """Whether a sandbox, which has only a loopback and a hosts file, can call this very address."""
        return (self.host == "127.0.0.1" or not _is_address(self.host)) and self.port not in RESERVED_PORTS

    @property
    def is_public(self) -> bool:
        """Whether the host is certainly outside the local network."""
        if _is_address(self.host):
            return ipaddress.ip_address(self.host).is_global
        return "." in self.host and not self.host.endswith(_PRIVATE_SUFFIXES)

    def stand_in(self, label: str) -> "Endpoint":
        """The same service under a name that depends on `label` alone."""
        host = f"model-{hashlib.sha256(label.encode()).hexdigest()[:8]}.internal"
        return replace(self, host=host, port=_DEFAULT_PORTS[self.scheme])


def parse_endpoint(url: str, name: str) -> Endpoint:
    """`name` is the setting to blame. The URL is never quoted, since it may hold a key."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise SettingsError(f"{name} has a malformed host or port") from None
    host, path = parts.hostname or "", parts.path.rstrip("/")
    if parts.scheme not in _DEFAULT_PORTS:
        raise SettingsError(f"{name} must start with http:// or https://")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise SettingsError(
            f"{name} has a user, password, query or fragment, which the sandbox could read",
            hint="give a plain base URL, and the key in the provider's key setting",
        )
    if port == 0 or len(host) > 253 or "%" in host or not (_is_address(host) or _DNS_NAME.fullmatch(host)):
        raise SettingsError(f"{name} has a malformed host or port")
    if not _PATH.fullmatch(path):
        raise SettingsError(f"{name} has a path with characters or segments that the gateway cannot match")
    # Model servers print the address that they bind, and people paste it.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return Endpoint(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], path)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
