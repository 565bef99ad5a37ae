"""A throwaway certificate authority, so that a mock can answer under a provider's host name."""

import ssl
from collections.abc import Sequence
from pathlib import Path

from orchestrator.network.certificates import issue


def server_context(hosts: Sequence[str], ca_file: Path) -> ssl.SSLContext:
    """A context that serves these names. The authority's certificate is written to `ca_file`."""
    certificates, chain = issue(hosts), ca_file.with_name("server.pem")
    ca_file.write_text(certificates.authority)
    chain.write_text(certificates.server + certificates.server_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain)
    return context
