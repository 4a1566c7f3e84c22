"""The `blockq` command. A command's module is imported only when it is called."""

import gc
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from redis import RedisError

from blockq.cli.logs import start_logging
from blockq.cli.parser import Arguments, Command, Parser
from blockq.cli.signals import Terminated
from blockq.protocol.errors import BlockqError, QueueFull
from blockq.protocol.result import RequestFailed
from blockq.settings.commands import LogSettings
from blockq.settings.queue import QueueSettings

log = logging.getLogger(__name__)

# Name: the module of blockq.cli.commands that has `NAME_command`, and what it does.
COMMANDS = {
    "run": ("run", "answer a file of prompts, or one prompt"),
    "job": ("job", "list jobs, wait for one, get its results, or steer it"),
    "up": ("up", "start Redis, aggregator, workers, gateway and job runner together"),
    "aggregator": ("roles", "sort waiting requests into blocks"),
    "worker": ("roles", "run blocks on a model"),
    "serve": ("roles", "the HTTP gateway: OpenAI's API, metrics and the dashboard"),
    "jobs": ("roles", "the job runner: runs kept jobs and batches, and sends webhooks"),
    "submit": ("requests", "send one request, and print its id"),
    "result": ("requests", "wait for a request's result, and print it"),
    "cancel": ("requests", "end a request, wherever it is"),
    "prompt": ("named_prompts", "add, list and remove named prompts"),
    "model": ("models", "list the models that are served, or remove one"),
    "status": ("status", "whether a queue is healthy, and when it will be done"),
    "dead": ("dead", "list, retry and drop requests that killed their workers"),
    "bench": ("bench", "time a model on this machine, beside other engines"),
    "health": ("health", "exit with 0 if a role on this host is alive, for health checks"),
    "about": ("about", "print what was run to make an output"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 all done, 1 some request failed, 2 the call or the set-up is wrong."""
    words = list(sys.argv[1:] if argv is None else argv)
    start_logging(LogSettings())
    try:
        with _loading() if argv is None else nullcontext():
            command, arguments = _parse(words)
        start_logging(arguments.read(LogSettings))
        status = command.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as interrupt:
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except (RequestFailed, QueueFull, TimeoutError) as error:
        log.critical("%s", error)
        return 1
    except BlockqError as error:
        log.critical("%s", error)
        return 2
    except RedisError as error:
        log.critical("Redis refused a command: %s", error)
        return 2
    except OSError as error:
        log.critical("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    return status


def load(name: str) -> tuple[Command, Parser]:
    module, summary = COMMANDS[name]
    command: Command = pkgutil.resolve_name(f"{__name__}.commands.{module}:{name}_command")
    takes = (*command.takes, QueueSettings, LogSettings)
    return command, Parser(f"blockq {name}", summary, takes, command.usage)


@contextmanager
def _loading() -> Iterator[None]:
    """Modules stay, so no collection need search them: not now, not later, and not at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parse(words: list[str]) -> tuple[Command, Arguments]:
    # The flags that all commands take may also stand before the command's name.
    at = 0
    while at < len(words) and words[at].partition("=")[0] in _SHARED_FLAGS:
        at += 1 if "=" in words[at] else 2
    name = words.pop(at) if at < len(words) else None
    if name == "--version":
        from importlib.metadata import version

        print(f"blockq {version('blockq')}")
        raise SystemExit(0)
    if name in (None, "-h", "--help", "help"):
        print(_overview(), file=sys.stdout if name else sys.stderr)
        raise SystemExit(0 if name else 2)
    if name not in COMMANDS:
        Parser("blockq").refuse("command", name, COMMANDS)
    command, parser = load(name)
    return command, parser.parse(words)


_SHARED_FLAGS = ("--redis", "--queue", "--log-level", "--log-format")


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: blockq COMMAND [flags]\n\nA durable queue for LLM inference.\n\n"
        f"commands:\n{commands}\n\n`blockq COMMAND --help` lists a command's flags. Try:\n"
        "  blockq run --chat --prompt 'What is the capital of France?'"
    )
