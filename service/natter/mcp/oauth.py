"""The bridge's own login to an HTTP server: client credentials, or an operator's one-time login."""

import contextlib
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx2
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from natter.agent.errors import ConfigError
from natter.mcp.servers import OAuth, Server
from natter.mcp.transports import login_client

OpenUrl = Callable[[str], Awaitable[object]]
_CURVES = {256: "ES256", 384: "ES384", 521: "ES512"}


def default_token_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "natter" / "mcp"


class Login:
    """Each URL has a folder of its own for its tokens. Raises `ConfigError` for settings that cannot work."""

    def __init__(self, server: Server, tokens: Path) -> None:
        self._server = server
        self._folder = tokens / hashlib.sha256(server.url.encode()).hexdigest()[:16]
        self._challenge_file = self._folder / "challenge.json"
        self.has_happened = False
        try:
            self._settings = _settings(server.oauth)
            self._auth = self._new_auth(self._note_challenge)
        except ValueError as error:
            raise ConfigError(f"the OAuth settings cannot be used: {error}") from None

    def auth(self) -> httpx2.Auth | None:
        """None until there is a login to use. One that is made while the bridge runs is picked up."""
        if any(name.lower() == "authorization" for name in self._server.headers):
            return None
        is_kept = os.path.isdir(self._folder)  # noqa: PTH112 (Path raises in a home that this user may not enter)
        return self._auth if self._server.oauth.client_credentials or is_kept else None

    def interactive(self, open_url: OpenUrl | None) -> oauth.UserAuth:
        """Sends the operator to the browser when the server asks for a login, or on `authorize`."""

        async def in_browser(auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
            if not challenge and self._challenge_file.exists():
                challenge = oauth.Challenge.model_validate_json(self._challenge_file.read_bytes())
            await oauth.authorize_in_browser(auth, challenge, open_url=open_url)
            self._challenge_file.unlink(missing_ok=True)
            self.has_happened = True

        return self._new_auth(in_browser)

    @property
    def is_wanted(self) -> bool:
        """Whether the server has asked a running bridge for a new login."""
        return self._challenge_file.exists()

    async def _note_challenge(self, _: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
        """Nobody is at a running bridge, so what the server wants is kept for the operator's next login."""
        if challenge:
            with contextlib.suppress(OSError):
                self._challenge_file.write_text(challenge.model_dump_json())
        scopes = f" with the scopes {' '.join(challenge.scopes)[:200]}" if challenge and challenge.scopes else ""
        raise oauth.AuthorizationRequiredError(f"an operator has to log in{scopes}")

    def _new_auth(self, handler: oauth.AuthorizationHandler) -> oauth.UserAuth:
        url, settings = self._server.url, self._server.oauth
        in_memory = settings.client_credentials
        app = oauth.OAuthApp(
            "natter",
            store=oauth.InMemoryOAuthStore() if in_memory else oauth.FileOAuthStore(self._folder, encryption_key=None),
            authorization_handler=handler,
            client_metadata_url=settings.client_metadata_url,
            server_settings={url: self._settings},
            http_client_factory=lambda: login_client(url),
        )
        return app.auth(url, user_id="operator")


def _settings(given: OAuth) -> oauth.ServerSettings:
    client = None
    if given.client_id and given.issuer:
        client = oauth.RegisteredClient(
            issuer=given.issuer,
            client_id=given.client_id,
            client_secret=given.client_secret,
            assertion_provider=_signer(given.client_id, Path(given.client_key)) if given.client_key else None,
        )
    return oauth.ServerSettings(
        client=client,
        issuer=given.issuer,
        grant=oauth.client_credentials if given.client_credentials else None,
        scopes=given.scopes or ([] if given.client_credentials else None),
        redirect_uri=given.redirect_uri,
        allow_fixed_redirect_uri=bool(given.redirect_uri),
    )


def _signer(client_id: str, key_file: Path) -> oauth.AssertionProvider:
    try:
        key = load_pem_private_key(pem := key_file.expanduser().read_bytes(), password=None)
    except OSError as error:
        raise ConfigError(f"cannot read {key_file}: {error.strerror}") from None
    except (ValueError, TypeError):
        raise ConfigError(f"{key_file} is not a private key in PEM without a password") from None
    algorithm = "EdDSA" if isinstance(key, ed25519.Ed25519PrivateKey) else "RS256"
    if isinstance(key, ec.EllipticCurvePrivateKey):
        algorithm = _CURVES.get(key.curve.key_size, "ES256")
    signed = SignedJWTParameters(
        issuer=client_id, subject=client_id, signing_key=pem.decode(), signing_algorithm=algorithm
    )
    return signed.create_assertion_provider()
