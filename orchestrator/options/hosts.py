"""Host names and presets for `allow_host` and `mirror`."""

import re
from collections.abc import Iterable

PRESETS = {
    "pypi": ("pypi.org", "files.pythonhosted.org"),
    "pytorch": ("download.pytorch.org", "download-r2.pytorch.org"),
    "conda": ("conda.anaconda.org", "repo.anaconda.com"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "crates": ("crates.io", "index.crates.io", "static.crates.io"),
    "go": ("proxy.golang.org", "sum.golang.org"),
    "maven": ("repo.maven.apache.org", "repo1.maven.org"),
    "rubygems": ("rubygems.org", "index.rubygems.org"),
    "debian": ("deb.debian.org", "security.debian.org"),
    "ubuntu": ("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
    "github": ("github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"),
    "huggingface": ("huggingface.co", "*.huggingface.co", "*.hf.co"),
}
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_HOST = re.compile(rf"(?P<name>(\*\.)?({_LABEL}\.)+[a-z][a-z0-9-]{{0,62}})\.?(:(?P<port>[1-9][0-9]{{0,4}}))?")


def normalize_host(text: str) -> str:
    """Validate a preset name or `[*.]name[:port]`, and return its canonical form."""
    entry = text.strip().lower()
    if entry in PRESETS:
        return entry
    match = _HOST.fullmatch(entry)
    if not match or len(match["name"]) > 253 or int(match["port"] or 0) > 65535:
        # A pasted URL may contain a password.
        description = "a URL" if {"/", "@"} & set(entry) else ascii(entry[:80])
        raise ValueError(
            f"{description} is neither a host name, like example.org, *.example.org or example.org:8443, "
            f"nor a preset ({', '.join(PRESETS)})"
        )
    return match["name"] + (f":{match['port']}" if match["port"] else "")


def normalize_mirror(text: str) -> str:
    """Validate a host name or IPv4 address with an optional port. A private host name may have no dot."""
    entry = text.strip().lower()
    match = re.fullmatch(rf"({_LABEL}\.){{0,20}}{_LABEL}(:([1-9][0-9]{{0,4}}))?", entry)
    if not match or int(match[3] or 0) > 65535:
        raise ValueError("expected a host such as mirror.example.org or 10.0.0.5:3141, with no scheme or path")
    return entry


def expanded(entries: Iterable[str]) -> list[str]:
    """Return the sorted hosts of `entries`, with each preset replaced by its hosts."""
    return sorted({host for entry in entries for host in PRESETS.get(entry, (entry,))})
