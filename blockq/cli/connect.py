"""Which Redis a command uses."""

from dataclasses import replace
from typing import TYPE_CHECKING

from blockq.cli.parser import Arguments
from blockq.settings.folders import default_url
from blockq.settings.queue import QueueSettings
from blockq.store.link import Link

if TYPE_CHECKING:
    from blockq.producer.sdk.client import Client


def queue_settings(arguments: Arguments) -> QueueSettings:
    """With `redis` filled in: the flag, else this user's `blockq up`, else the usual port."""
    settings = arguments.read(QueueSettings)
    return replace(settings, redis=settings.redis or default_url())


def open_link(arguments: Arguments) -> Link:
    settings = queue_settings(arguments)
    return Link(str(settings.redis), settings.queue)


def open_client(arguments: Arguments) -> "Client":
    from blockq.producer.sdk.client import Client  # late, so that no role's start waits for it

    settings = queue_settings(arguments)
    return Client(settings.redis, settings.queue)
