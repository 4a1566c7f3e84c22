"""The URL in a pickled client, which must lead to the same Redis wherever it is unpickled."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from blockq.protocol.errors import SetupError
from blockq.settings.folders import open_url
from blockq.store.link import Link

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True, slots=True)
class PortableUrl:
    """It is unpickled as a string. `given` is false if the client found its URL by itself."""

    link: Link
    given: bool

    def __reduce__(self) -> tuple[Any, ...]:
        url, address = self.link.url, self.link.address
        elsewhere: str | None = url
        if not address.seeds:
            elsewhere = open_url(address.options["path"])
        elif not self.given and all(host in _LOOPBACK for host, _ in address.seeds):
            elsewhere = None
        return _url_here, (socket.gethostname(), url, elsewhere, self.given)


def _url_here(home: str, url: str, elsewhere: str | None, given: bool) -> str:
    """Never that of this machine's own `blockq up`, whose socket may well have the same path."""
    if socket.gethostname() == home:
        return url
    if found := elsewhere or (not given and os.environ.get("BLOCKQ_REDIS")):
        return found
    raise SetupError(
        f"this client was pickled on {home}, and its Redis can be reached only there: start "
        "`blockq up --open-redis 0.0.0.0`, or make the client with a URL that all machines can use"
    )
