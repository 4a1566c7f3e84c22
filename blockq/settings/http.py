"""Settings of the HTTP gateway and of the job runner."""

import socket
from ipaddress import ip_address

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, setting


class GatewaySettings(Settings):
    host: str = setting("127.0.0.1", "address to listen on")
    port: int = setting(
        8000, "port of the HTTP gateway; 0 picks a free one", minimum=0, maximum=65535
    )
    api_keys: str | None = setting(
        None, "`TENANT:KEY` or `KEY`, with commas between; they guard all but /health", secret=True
    )
    auth: bool = setting(
        True, "refuse a `--host` other than loopback without keys; `--no-auth` allows it"
    )
    operators: str | None = setting(
        None, "tenants whose keys see all tenants in the dashboard and /metrics, with commas"
    )
    allowed_origins: str | None = setting(
        None, "web pages that may call the gateway, as in `http://localhost:3000`, with commas"
    )
    allowed_hosts: str | None = setting(
        None, "public host names that a gateway with no keys answers to, with commas between"
    )
    outage_seconds: float = setting(
        15.0, "how long a call waits while there is no worker, aggregator or Redis", minimum=0
    )
    default_max_tokens: int | None = setting(
        None,
        "`max_tokens` of a call or a batch row that gives none; without it, a chat has no limit",
        minimum=1,
    )
    max_body_mb: float = setting(
        16.0, "size limit in MiB of a JSON body, and of the requests that it makes", minimum=0.001
    )
    max_held_mb: float = setting(
        192.0,
        "memory in MiB for a tenant's large calls, and again for its small ones; others wait",
        minimum=0.001,
    )
    max_file_mb: float = setting(512.0, "size limit of an uploaded file in MiB", minimum=0.001)
    max_stored_mb: float = setting(
        2048.0, "size limit of all the files of one tenant in MiB", minimum=0.001
    )
    max_responses_mb: float = setting(
        256.0,
        "size limit in MiB of a tenant's stored responses; again for background ones",
        minimum=0.001,
    )
    read_seconds: float = setting(
        20.0,
        "time within which a call's headers must come, and 16 KiB more of its body",
        minimum=0.1,
    )

    def check_exposure(self) -> None:
        """Raises SetupError if other machines could use the queue, and nobody has said they may."""
        if self.auth and not listed(self.api_keys) and not _is_loopback(self.host):
            raise SetupError(
                f"--host {self.host!r} is not a loopback address, so anybody who can reach it "
                "could use the queue and read its files: set BLOCKQ_API_KEYS, or give --no-auth "
                "if something else guards the port"
            )


def _is_loopback(host: str) -> bool:
    """A name is, if all its addresses are. An empty host, which means every address, is not."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ip_address(address[0]).is_loopback for *_, address in found)


def listed(text: str | None) -> list[str]:
    """The items of a setting that has commas between them."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
