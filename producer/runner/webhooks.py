"""Sends webhooks, and signs them (the Standard Webhooks scheme)."""

import base64
import hmac
import ssl
import time

import httpx

from blockq.protocol.errors import BlockqError, SetupError
from blockq.settings.runner import JobsSettings
from blockq.store.webhook_hosts import AllowedHosts

_SECONDS = 10.0


class NotDelivered(BlockqError):
    """The message names the host, but not the rest of the URL, which often holds a token."""


class Webhooks:
    def __init__(self, settings: JobsSettings) -> None:
        self.hosts = AllowedHosts(settings.webhook_hosts)
        self._key = _key(settings.webhook_secret or "")
        # Neither a redirect nor a proxy from the environment may lead away from a listed host.
        self._client = httpx.Client(
            verify=_trusted(from_environment=bool(self.hosts.text)),
            timeout=_SECONDS,
            follow_redirects=False,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),  # silent hosts could take them all
        )

    def deliver(self, message_id: str, url: str, body: bytes) -> None:
        self.hosts.check(url)
        target, now = httpx.URL(url), str(int(time.time()))
        signature = hmac.new(self._key, f"{message_id}.{now}.".encode(), "sha256")
        signature.update(body)
        headers = {
            "content-type": "application/json",
            "user-agent": "blockq",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": "v1," + base64.b64encode(signature.digest()).decode(),
        }
        # Built apart from the client, which would add the cookies of earlier replies.
        request = httpx.Request("POST", target, headers=headers, content=body)
        try:
            response = self._client.send(request, stream=True)
            response.close()
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                problem = "has a certificate that is not trusted: correct it, or set SSL_CERT_FILE"
            else:
                problem = f"did not answer ({type(error).__name__})"
            raise NotDelivered(f"{target.host} {problem}") from None
        if not response.is_success:
            raise NotDelivered(f"{target.host} answered {response.status_code}")

    def close(self) -> None:
        self._client.close()


def _trusted(from_environment: bool) -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context(trust_env=from_environment)
    except OSError as error:
        raise SetupError(f"SSL_CERT_FILE names no file of certificates: {error}") from None


def _key(secret: str) -> bytes:
    if not secret.startswith("whsec_"):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        raise SetupError("after `whsec_`, --webhook-secret must be base64") from None
