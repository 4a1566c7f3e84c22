"""What every call passes first: who sent it, and from which web page."""

import base64
import hashlib
import ipaddress
import re
from contextlib import suppress
from functools import lru_cache

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from blockq.producer.gateway.dashboard.routes import refusal_page
from blockq.producer.gateway.wire import Refusal, error_response
from blockq.protocol.errors import SetupError, shown
from blockq.settings.http import GatewaySettings, listed

DEFAULT_TENANT = "default"

# No slash, which is what keeps one tenant's request ids apart from another's.
_KEY = re.compile(r"(?:([\w.@-]{1,64}):)?([!-9;-~]+)", re.ASCII)
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".svc")
_BROWSER_ACCEPTS = b"text/html,application/xhtml"  # when it opens a page


def key_tenant(request: Request) -> str | None:
    """The tenant that the caller's key names. None if the gateway has no keys."""
    tenant: str | None = request.scope["state"]["tenant"]
    return tenant


def owner(request: Request) -> str:
    """Whose files and batches the caller sees."""
    return key_tenant(request) or DEFAULT_TENANT


def parse_keys(text: str | None) -> dict[bytes, str]:
    """Tenants by the digests of their keys, so that the time of a look-up tells nothing."""
    tenants: dict[bytes, str] = {}
    for number, entry in enumerate(listed(text), 1):
        if not (found := _KEY.fullmatch(entry)):
            raise SetupError(
                f"entry {number} of --api-keys must be KEY or TENANT:KEY; a tenant is letters, "
                "digits or any of _.@-, and a key is ASCII with no space or colon"
            )
        tenant = found[1] or DEFAULT_TENANT
        if tenants.setdefault(_digest(found[2].encode()), tenant) != tenant:
            raise SetupError(f"entry {number} of --api-keys repeats the key of another tenant")
    if text and not tenants:
        raise SetupError("--api-keys holds no key")
    return tenants


class Guard:
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app, self._settings = app, settings
        self._tenants = parse_keys(settings.api_keys)
        self._origins = set(listed(settings.allowed_origins))
        self._hosts = {name.lower() for name in listed(settings.allowed_hosts)}
        self._operators = set(listed(settings.operators))
        if keyless := self._operators - {*self._tenants.values()}:
            raise SetupError(
                f"--operators names {shown(min(keyless))}, who has no key in --api-keys"
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" and scope["method"] != "POST":
            return await self._app(scope, receive, send)
        headers: dict[bytes, bytes] = dict(scope["headers"])
        try:
            self._check_browser(headers)
            tenant = self._tenant(headers)
            # Whose work the dashboard shows. None, without keys or for an operator, is everybody's.
            viewer = None if tenant in self._operators else tenant
            scope["state"].update(tenant=tenant, viewer=viewer)
        except Refusal as refusal:
            response = error_response(refusal)
            if headers.get(b"accept", b"").startswith(_BROWSER_ACCEPTS):
                response = refusal_page(refusal.status, str(refusal))
            if refusal.status == 401:
                # Basic makes a browser ask for the key, which is right for the dashboard alone.
                scheme = "Bearer" if scope["path"].startswith("/v1/") else "Basic"
                response.headers["www-authenticate"] = f'{scheme} realm="blockq"'
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_browser(self, headers: dict[bytes, bytes]) -> None:
        """Any web page can send to loopback, and can read too once its own name points there."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not self._tenants and not self._answers_to(host):
            message = f"the host {shown(host)} is not in --allowed-hosts, and no --api-keys are set"
            raise Refusal(403, "host_not_allowed", message)
        origin = headers.get(b"origin", b"").decode("latin-1")
        own = origin.partition("://")[2] == host or headers.get(b"sec-fetch-site") == b"same-origin"
        if origin and not own and self._origins.isdisjoint((origin, "*")):
            message = f"the origin {shown(origin)} is not in --allowed-origins"
            raise Refusal(403, "origin_not_allowed", message)

    def _answers_to(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or name in self._hosts:
            return True
        return _is_address(name)

    def _tenant(self, headers: dict[bytes, bytes]) -> str | None:
        if not self._tenants:
            return None
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        key = credentials.strip() if scheme.lower() == b"bearer" else b""
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                key = base64.b64decode(credentials).partition(b":")[2]
        if tenant := self._tenants.get(_digest(key)):
            return tenant
        problem = "the API key is wrong" if key else "an API key is needed"
        raise Refusal(401, "invalid_api_key", f"{problem}; send `Authorization: Bearer KEY`")


@lru_cache(64)
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
