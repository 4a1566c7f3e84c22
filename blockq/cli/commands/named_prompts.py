"""`blockq prompt`: named prompts."""

import logging

from blockq.cli.connect import open_client
from blockq.cli.output import print_text
from blockq.cli.parser import Arguments, Positional, command
from blockq.producer.tables.read.source import read_text
from blockq.protocol.errors import SetupError, shown
from blockq.settings.commands import EncodingSettings

log = logging.getLogger(__name__)

_USAGE = {"add": ["NAME", "FILE"], "list": [], "show": ["NAME"], "rm": ["NAME"]}


@command(
    Positional("action", choices=_USAGE),
    Positional("words", "NAME FILE", "*", "FILE `-` is standard input"),
    EncodingSettings,
    usage="blockq prompt add NAME FILE | list | show NAME | rm NAME [flags]",
)
def prompt_command(arguments: Arguments) -> int:
    action, words = arguments.action, arguments.words
    if len(words) != len(_USAGE[action]):
        raise SetupError(f"usage: blockq prompt {' '.join([action, *_USAGE[action]])}")
    with open_client(arguments) as client:
        if action == "add":
            encoding = arguments.read(EncodingSettings).encoding
            client.add_prompt(words[0], read_text(words[1], encoding))
            log.info("stored the prompt %r", words[0])
        elif action == "list":
            for name, text in sorted(client.list_prompts().items()):
                print_text(f"{name}\t{len(text)} characters\t{shown(text)}")
        elif action == "show" and (found := client.list_prompts().get(words[0])) is not None:
            print_text(found, end="")
        elif not (action == "rm" and client.remove_prompt(words[0])):
            raise SetupError(f"no prompt is named {shown(words[0])}; see `blockq prompt list`")
    return 0
