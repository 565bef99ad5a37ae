"""The host's package index, proxy and CA settings, as files for a build step's memory."""

import configparser
import os
import shlex
import sys
from pathlib import Path

import platformdirs

_PIP_KEYS = ("index-url", "extra-index-url", "trusted-host", "cert", "proxy", "timeout")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE")


def _pip_settings() -> dict[str, str]:
    """What pip itself would use: its files from the least to the most specific, then its variables."""
    config = configparser.RawConfigParser(strict=False)
    config.read(
        [
            "/etc/xdg/pip/pip.conf",
            "/etc/pip.conf",
            os.path.expanduser("~/.pip/pip.conf"),
            os.path.expanduser("~/.config/pip/pip.conf"),
            platformdirs.user_config_path("pip") / "pip.conf",
            Path(sys.prefix, "pip.conf"),
            os.environ.get("PIP_CONFIG_FILE", ""),
        ],
        encoding="utf-8-sig",
    )
    stored = {
        key.replace("_", "-"): value
        for section in ("global", "install")
        if config.has_section(section)
        for key, value in config.items(section)
    }
    names = {"PIP_" + key.upper().replace("-", "_"): key for key in _PIP_KEYS}
    settings = {name: os.environ.get(name) or stored.get(key, "") for name, key in names.items()}
    return {name: value for name, value in settings.items() if value}


def host_settings(folder: str) -> dict[str, bytes]:
    """A shell file `host.env` to source, and the CA bundle that it names, for a step that keeps them in `folder`."""
    env = _pip_settings()
    env |= {name: value for name in _PROXIES if (value := os.environ.get(name) or os.environ.get(name.upper()))}
    files = {}
    bundle = env.pop("PIP_CERT", None) or next(filter(None, map(os.environ.get, _CA_VARIABLES)), None)
    if bundle and Path(bundle).is_file():
        files["ca.pem"] = Path(bundle).read_bytes()
        files["apt.conf"] = f'Acquire::https::CaInfo "{folder}/ca.pem";\n'.encode()
        env |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE", "GIT_SSL_CAINFO"), f"{folder}/ca.pem")
        env["APT_CONFIG"] = f"{folder}/apt.conf"
    files["host.env"] = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items()).encode()
    return files
