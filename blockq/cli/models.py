"""`blockq model`: the models behind a queue's name."""

import logging

from blockq.cli.connect import open_link
from blockq.cli.output import print_json
from blockq.cli.parser import Arguments, Command, Parser
from blockq.protocol.errors import SetupError, shown
from blockq.store.keys import place_of
from blockq.store.link import Link
from blockq.store.model_link import link_at
from blockq.store.queue.models import read_catalog, remove_model, workers_by_place

log = logging.getLogger(__name__)

_KEPT_BY = {
    "workers": "still has workers: stop them first",
    "backlog": "has unfinished requests: let a worker finish them, or cancel them",
}


def _configure(parser: Parser) -> None:
    parser.add_positional("action", choices=("list", "rm"))
    parser.add_positional("name", nargs="?", metavar="NAME", help="of the extra model to remove")


def _model(arguments: Arguments) -> int:
    link = open_link(arguments)
    catalog = link.retry(lambda: read_catalog(link))
    if arguments.action == "list":
        workers = workers_by_place(link, catalog)
        for place, model in catalog.models.items():
            about = {"model": model.name, "kinds": model.kinds}
            about |= {"adapters": model.adapters, "aliases": model.aliases}
            print_json(about | {"queue": link.keys.queue_at(place), "workers": len(workers[place])})
    elif not arguments.name:
        raise SetupError("give the name of the model to remove")
    elif (place := place_of(arguments.name)) in catalog.models:
        _remove(link_at(link, place), arguments.name)
    else:
        raise SetupError(f"{shown(arguments.name)} is no extra model; see `blockq model list`")
    return 0


def _remove(link: Link, name: str) -> None:
    if cause := remove_model(link, False):
        raise SetupError(f"the model {name!r} {_KEPT_BY[cause]}")
    log.info("removed %r", name)


MODEL = Command(_configure, _model)
