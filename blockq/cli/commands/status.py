"""`blockq status`: whether a queue is healthy, when it will be done, and what to change."""

import logging
import time
from collections.abc import Iterator

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from blockq.cli.connect import queue_settings
from blockq.cli.logs import escaped
from blockq.cli.output import print_json
from blockq.cli.parser import Arguments, command
from blockq.cli.signals import interrupt_on_sigterm
from blockq.cli.status_view import status_view
from blockq.cli.views import print_view
from blockq.monitor.outages import operator_words
from blockq.monitor.status import Status, read_status
from blockq.protocol.errors import Unavailable
from blockq.settings.commands import StatusSettings
from blockq.store.link import Link

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 3  # a reading takes milliseconds


@command(StatusSettings)
def status_command(arguments: Arguments) -> int:
    link, settings = _impatient_link(arguments), arguments.read(StatusSettings)
    interrupt_on_sigterm()
    try:
        first = link.retry(lambda: read_status(link), seconds=2)
    except Unavailable as error:
        raise Unavailable(operator_words(error)) from None
    readings = _watch(link, first, settings.interval) if settings.watch else iter([first])
    console = Console(highlight=False)
    if settings.watch and console.is_terminal and not settings.json:
        with Live(console=console, auto_refresh=False, screen=True) as live:
            for reading in readings:
                view = status_view(reading) if isinstance(reading, Status) else _outage(reading)
                live.update(view, refresh=True)
        return 0
    for reading in readings:
        if not isinstance(reading, Status):
            log.warning("%s Trying again.", operator_words(reading))
        elif settings.json:
            print_json(msgspec.to_builtins(reading))
        else:
            print_view(status_view(reading), "\n\n" if settings.watch else "\n")
    return 0


def _impatient_link(arguments: Arguments) -> Link:
    """A frozen Redis is soon reported. A `socket_timeout` in the URL comes later, and wins."""
    settings = queue_settings(arguments)
    server, _, options = str(settings.redis).partition("?")
    return Link(f"{server}?socket_timeout={_ANSWER_SECONDS}&{options}", settings.queue)


def _watch(link: Link, first: Status, interval: float) -> Iterator[Status | Unavailable]:
    yield first
    while True:
        time.sleep(interval)
        try:
            yield read_status(link)
        except Unavailable as error:
            yield error


def _outage(error: Unavailable) -> Text:
    return Text(f"{escaped(operator_words(error))} Trying again.", "bold red")
