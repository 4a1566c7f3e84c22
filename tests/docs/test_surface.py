"""What blockq promises to keep.

surface.txt lists the part of the code's surface that the manual shows, and nothing else. A line may
leave it, together with what it promised, once CHANGELOG.md has an upgrade step that names it.
"""

import inspect
import re
import subprocess
from pathlib import Path

import pytest

import blockq
import blockq.jobs
from blockq import cli
from blockq.producer.gateway.app import routers
from blockq.producer.gateway.backend import Backend
from blockq.producer.sdk.core import Core
from blockq.protocol.errors import Code
from blockq.protocol.fields import FIELDS
from blockq.settings.declare import choices
from blockq.settings.http import GatewaySettings
from blockq.settings.variables import flag
from blockq.store.keys import Keys
from tests.docs.pages import DOCS, MANUAL, ROOT, prose
from tests.support.programs import require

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


@pytest.fixture
def offered(redis_url):
    """A line for each thing that the code lets a user reach."""
    keys = Keys("default")
    lines = {*python_surface(), *command_surface(), *http_surface(redis_url)}
    lines |= {f"request {name}" for name in FIELDS} | {f"error {code}" for code in Code}
    return lines | {f"redis {key}" for key in (*map(bytes.decode, keys.inboxes), keys.out("<id>"))}


def quoted(*pages):
    """What these pages put in backticks, a span on each line."""
    return "\n".join(re.findall(r"`([^`]+)`", "".join(prose(page.read_text()) for page in pages)))


def names(line):
    """The names by which a reader would look a line up, the most specific last."""
    match line.split(" ", 1):
        case "python", rest:
            return re.findall(r"\w+", re.sub(r"(=| at ).*", "", rest))
        case "http", route:
            return [re.sub(r"{\w+}", "ID", route).replace("{name:path}", "NAME")]
        case "redis", key:
            return [key.removeprefix("blockq:{default}:")]
        case _, rest:
            return rest.split()


def has(text, name):
    return re.search(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", text)


def pinned():
    return set(PINNED.read_text().splitlines())


def once_pinned():
    """The lines of each committed surface.txt, since there has been a changelog."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")

    def git(*words):
        return subprocess.check_output([require("git"), *words], cwd=ROOT, text=True)

    path = PINNED.relative_to(ROOT)
    first = git("rev-list", "HEAD", "--", "CHANGELOG.md").split()[-1]
    commits = [first, *git("rev-list", f"{first}..HEAD", "--", path).split()]
    return {line for commit in commits for line in git("show", f"{commit}:{path}").splitlines()}


def test_pinned_surface_is_what_the_manual_shows(offered):
    manual, sdk = quoted(*MANUAL), quoted(DOCS / "clients.md", DOCS / "requests.md")
    # The manual says once that a field is also a flag.
    manual += "".join(f"\n{flag(name)}" for name in FIELDS if has(manual, name))
    shown = {
        line
        for line in offered
        if all(
            has(sdk if line.startswith("python") else manual, name)
            for name in names(line)
            if name not in ("object", "Exception")  # bases that go without saying
        )
    }
    assert not pinned() - offered, "a promise is broken"
    assert not pinned() - shown, "the manual must show what is promised"
    assert not shown - pinned(), "the manual promises these, so add them to surface.txt"


def test_a_promise_that_was_taken_back_has_an_upgrade_step(offered):
    changelog = quoted(ROOT / "CHANGELOG.md")
    gone = once_pinned() - offered
    # One step covers a class with its members, or a method with its parameters.
    wholes = {line.partition(": ")[0] for line in gone}
    parts = tuple(whole + mark for whole in wholes for mark in ".(")
    unexplained = [
        whole
        for whole in wholes
        if not whole.startswith(parts) and not has(changelog, names(whole)[-1])
    ]
    assert not unexplained, "CHANGELOG.md must name these"
