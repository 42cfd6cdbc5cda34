"""What an operator can do about an error of the NATS connection."""

import re

_ADVICE = {
    "authorization violation|authentication (expired|revoked)": (
        "NATS refused the login: check nats.credentials_file, nats.nkey_seed, nats.token, "
        "or nats.user and nats.password"
    ),
    "permissions violation for subscription": (
        "let this NATS user subscribe to the subject, or set nats.inbox_prefix to the inbox that it may use"
    ),
    "permissions violation": "let this NATS user publish to the subject",
    "maximum .*connections": "raise max_connections for the NATS account or server; each replica and command needs one",
    "maximum subscriptions": "raise max_subscriptions for the NATS account or user, or lower nats.partitions",
    "mismatch, certificate": "connect by a name in the server's certificate, or set nats.tls_server_name",
    "certificate verify failed": "set nats.tls_ca_file to the authority that signed the server's certificate",
    "secure connection not available|wrong.version.number": (
        "the server does not offer TLS in this way: check its `tls` block, nats.url and nats.tls_first"
    ),
    "alert|connectionreset|connection lost|brokenpipe|nats: $|unexpected eof": (
        "the server hung up: see its log; if it verifies clients, it must trust nats.tls_cert_file"
    ),
    "timeouterror": "check nats.url and the network; a server with `handshake_first` needs nats.tls_first",
    "connectionrefused|connect call failed|gaierror": "check nats.url, and that nats-server is running",
}


def advice_on(problem: str) -> str | None:
    """`problem` is the error as `describe` puts it."""
    return next((advice for sign, advice in _ADVICE.items() if re.search(sign, problem, re.IGNORECASE)), None)
