"""`blockq model`: the models behind a queue's name."""

import logging

from blockq.cli.connect import open_link
from blockq.cli.output import print_json
from blockq.cli.parser import Arguments, Positional, command
from blockq.protocol.errors import SetupError, shown
from blockq.store.keys import extra_partition
from blockq.store.queue.models import read_catalog, remove_model
from blockq.store.queue.roster import workers_of

log = logging.getLogger(__name__)

_KEPT_BY = {
    "workers": "still has workers: stop them first",
    "backlog": "has unfinished requests: let a worker finish them, or cancel them",
}


@command(
    Positional("action", choices=("list", "rm")),
    Positional("name", "NAME", "?", "of the extra model to remove"),
)
def model_command(arguments: Arguments) -> int:
    link = open_link(arguments)
    catalog = link.retry(lambda: read_catalog(link))
    if arguments.action == "list":
        for partition, model in catalog.models.items():
            about = {"model": model.name, "kinds": model.kinds}
            about |= {"adapters": model.adapters, "aliases": model.aliases}
            workers = len(workers_of(link, partition))
            print_json(about | {"queue": link.keys.label(partition), "workers": workers})
        return 0
    if not (name := arguments.name):
        raise SetupError("give the name of the model to remove")
    if (partition := extra_partition(name)) not in catalog.models:
        raise SetupError(f"{shown(name)} is no extra model; see `blockq model list`")
    if cause := remove_model(link, partition, False):
        raise SetupError(f"the model {name!r} {_KEPT_BY[cause]}")
    log.info("removed %r", name)
    return 0
