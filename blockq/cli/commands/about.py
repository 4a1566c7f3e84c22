"""`blockq about`: what was run to make an output."""

import json

from blockq.cli.output import print_text
from blockq.cli.parser import Arguments, Positional, command
from blockq.producer.job.output.about import provenance_of


@command(Positional("name", "OUTPUT", None, "a file, a folder of shards, or a URL of either"))
def about_command(arguments: Arguments) -> int:
    print_text(json.dumps(provenance_of(arguments.name).to_dict(), ensure_ascii=False, indent=2))
    return 0
