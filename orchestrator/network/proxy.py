"""A company's HTTP proxy, through which the gateway and egress reach the outside."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from requests.utils import should_bypass_proxies

from orchestrator.errors import InputError

DIRECT = "none"


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


@dataclass(frozen=True)
class CompanyProxy:
    """`url` is read only when something has to go through it, so an unusable one does not stop a local run."""

    url: str = field(repr=False)
    exempt: tuple[str, ...] = ()

    @classmethod
    def chosen(cls, option: str | None) -> "CompanyProxy | None":
        url = (_variable("https_proxy") if option is None else option).strip()
        exempt = tuple(_variable("no_proxy").lower().replace(",", " ").split())
        if url.lower() in ("", DIRECT) or "*" in exempt:
            return None
        return cls(url if "://" in url else f"http://{url}", exempt)

    def carries(self, address: str) -> bool:
        return not should_bypass_proxies(f"https://{address}", ",".join(self.exempt))

    @property
    def address(self) -> str:
        """`host:port`."""
        try:
            parts = urlsplit(self.url)
            host, port = parts.hostname or "", parts.port or 80
            if parts.scheme == "http" and re.fullmatch(r"[\w.:-]+", host, re.ASCII) and parts.path in ("", "/"):
                return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        except ValueError:
            pass
        raise InputError(
            "the proxy (--proxy, or else HTTPS_PROXY) must be like http://[USER:PASSWORD@]HOST:PORT",
            hint=f"percent-encode the password; or --proxy {DIRECT} to connect directly",
        )

    @property
    def login(self) -> str:
        """`user:password`, or "" without one."""
        parts = urlsplit(self.url)
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else ""
        if not login.isprintable():
            raise InputError("the proxy's user or password has a control character")
        return login
