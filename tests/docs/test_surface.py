"""What blockq promises to keep. A line leaves surface.txt only with a step in the changelog."""

import inspect
from pathlib import Path

import blockq
import blockq.jobs
from blockq import cli
from blockq.producer.gateway.app import routers
from blockq.producer.gateway.backend import Backend
from blockq.producer.sdk.core import Core
from blockq.protocol.errors import Code
from blockq.protocol.request import FIELDS
from blockq.settings.http import GatewaySettings
from blockq.settings.variables import choices, flag
from blockq.store.keys import Keys

PINNED = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    """A line for each parameter, so that a new optional one changes no old line."""
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"python {name}({each.replace(annotation=each.empty)}{position})"


def python_surface():
    for module in (blockq, blockq.jobs):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if not inspect.isclass(value):
                yield from parameters(name, value)
                continue
            yield f"python {name}: {', '.join(base.__name__ for base in value.__bases__)}"
            if short.endswith("Client"):
                yield from parameters(name, value)
            for member, attribute in vars(value).items():
                if member.startswith("_"):
                    continue
                if inspect.isfunction(attribute):
                    yield from parameters(f"{name}.{member}", attribute)
                else:
                    yield f"python {name}.{member}"


def command_surface():
    for name in cli.COMMANDS:
        yield f"command {name}"
        for group in cli.load(name)[1].settings.values():
            for setting in group:
                yield f"command {name} {flag(setting.name)}"
                for choice in choices(setting):
                    yield f"choice {flag(setting.name)} {choice}"


def http_surface(url):
    for router in routers(Backend(Core(url, "default"), GatewaySettings())):
        for route in router.routes:
            if not route.path.startswith("/dashboard/"):  # the page's own
                yield from (f"http {method} {route.path}" for method in route.methods)


def surface(url):
    keys = Keys("default")
    lines = {*python_surface(), *command_surface(), *http_surface(url)}
    lines |= {f"request {name}" for name in FIELDS} | {f"error {code}" for code in Code}
    return lines | {f"redis {key}" for key in (*map(bytes.decode, keys.inboxes), keys.out("<id>"))}


def test_public_surface_is_the_pinned_one(redis_url):
    pinned, now = set(PINNED.read_text().splitlines()), surface(redis_url)
    assert not pinned - now, "a promise is broken"
    assert not now - pinned, "to promise these for good, add them to surface.txt"
