"""NKeys and JWTs, as `nsc` would make them."""

import base64
import json
import os
import time

import nkeys


def new_key(kind=nkeys.PREFIX_BYTE_USER):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _jwt(issuer, subject, kind, **claims):
    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": int(time.time()) - 60}
    body |= {"name": kind, "nats": {"type": kind, "version": 2, **claims}}
    signed = ".".join(_encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return f"{signed}.{_encoded(issuer.sign(signed.encode()))}"


class Operator:
    """`config` makes a server trust this operator and its one account, which has JetStream, with any `tiers`."""

    def __init__(self, tiers=None):
        operator, system = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
        self._account = new_key(nkeys.PREFIX_BYTE_ACCOUNT)
        limits = dict.fromkeys(["subs", "data", "payload", "conn", "disk_storage", "streams", "consumer"], -1)
        if tiers:
            limits = dict.fromkeys(["subs", "data", "payload", "conn"], -1) | {"tiered_limits": tiers}
        accounts = {
            system.public_key.decode(): _jwt(operator, system, "account"),
            self._account.public_key.decode(): _jwt(operator, self._account, "account", limits=limits),
        }
        self.config = f"""
            operator: "{_jwt(operator, operator, "operator")}"
            system_account: {system.public_key.decode()}
            resolver: MEMORY
            resolver_preload: {json.dumps(accounts, indent=1)}
        """

    def credentials(self):
        user = new_key()
        return (
            f"-----BEGIN NATS USER JWT-----\n{_jwt(self._account, user, 'user', subs=-1, data=-1, payload=-1)}\n"
            "------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
        )
