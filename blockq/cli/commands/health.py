"""`blockq health`: for a container's health check, where a process that exists proves little."""

import socket
from collections.abc import Callable

from blockq.cli.connect import open_link
from blockq.cli.output import print_text
from blockq.cli.parser import Arguments, Only, Positional, command
from blockq.monitor.outages import operator_words
from blockq.monitor.words import loading_words
from blockq.protocol.errors import Unavailable
from blockq.settings.http import GatewaySettings
from blockq.settings.runner import JobsSettings
from blockq.store.link import Link
from blockq.store.queue.roster import live_aggregators, live_runners, live_workers, loading_workers
from blockq.supervisor.pipeline import gateway_url


def _worker(arguments: Arguments) -> bool:
    return any(worker.host == socket.gethostname() for worker in live_workers(open_link(arguments)))


def _aggregator(arguments: Arguments) -> bool:
    return _any_on_this_host(live_aggregators(open_link(arguments)))


def _jobs(arguments: Arguments) -> bool:
    link = open_link(arguments)
    if url := arguments.read(JobsSettings).rq_redis:
        Link(url, link.keys.queue).touch()
    return _any_on_this_host(live_runners(link))


def _any_on_this_host(process_names: list[str]) -> bool:
    return any(name.startswith(f"{socket.gethostname()}:") for name in process_names)


def _gateway(arguments: Arguments) -> bool:
    import httpx

    url = gateway_url(arguments.read(GatewaySettings))
    try:
        return httpx.get(f"{url}/health", timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def _lack(arguments: Arguments) -> str:
    loading = loading_workers(open_link(arguments)) if arguments.role == "worker" else []
    if here := [worker for worker in loading if worker.host == socket.gethostname()]:
        return f"not ready: {loading_words(here)}"
    return f"no `blockq {arguments.role}` on this host is at work"


_CHECKS: dict[str, Callable[[Arguments], bool]] = {
    "worker": _worker,
    "aggregator": _aggregator,
    "serve": _gateway,
    "jobs": _jobs,
}


@command(
    Positional("role", choices=_CHECKS),
    Only(GatewaySettings, ["host", "port"]),
    Only(JobsSettings, ["rq_redis"]),
)
def health_command(arguments: Arguments) -> int:
    try:
        alive = _CHECKS[arguments.role](arguments)
        verdict = "ok" if alive else _lack(arguments)
    except Unavailable as error:
        alive, verdict = False, operator_words(error)
    print_text(verdict)
    return 0 if alive else 1
