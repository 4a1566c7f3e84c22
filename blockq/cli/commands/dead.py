"""`blockq dead`: requests that killed their workers."""

import logging
from datetime import UTC, datetime

from blockq.cli.connect import open_link
from blockq.cli.output import print_json
from blockq.cli.parser import Arguments, Positional, command
from blockq.protocol.errors import SetupError
from blockq.settings.commands import DeadSettings
from blockq.store.queue import dead

log = logging.getLogger(__name__)


@command(
    Positional("action", choices=("list", "retry", "drop")),
    Positional("ids", "ID", "*", "with none, `retry` retries all"),
    DeadSettings,
)
def dead_command(arguments: Arguments) -> int:
    link, ids = open_link(arguments), arguments.ids
    link.retry(link.touch)
    if arguments.action == "list":
        for letter in dead.dead_letters(link):
            if not ids or letter.request.id in ids:
                accepted = datetime.fromtimestamp(letter.accepted_ms / 1000, UTC)
                print_json(
                    {"id": letter.request.id, "accepted": accepted} | letter.request.fields()
                )
        return 0
    if arguments.action == "drop" and not (ids or arguments.read(DeadSettings).all):
        raise SetupError("give the ids to drop, or --all")
    act, done = (
        (dead.retry, "sent again") if arguments.action == "retry" else (dead.drop, "dropped")
    )
    status = 0
    for request_id in ids or [letter.request.id for letter in dead.dead_letters(link)]:
        if act(link, request_id):
            log.info(done, extra={"request_id": request_id})
        else:
            log.error("no such dead letter, or its id is in use", extra={"request_id": request_id})
            status = 1
    return status
