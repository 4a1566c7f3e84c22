"""`blockq up`: every role, under one supervisor."""

import logging
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from blockq.cli.parser import Arguments, command
from blockq.cli.signals import interrupt_on_sigterm
from blockq.protocol.errors import SetupError
from blockq.settings.commands import LogSettings, StorageSettings
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.settings.folders import default_data_dir, job_store_dir, make_private, open_url_file
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import OpenRedisSettings
from blockq.settings.runner import JobsSettings
from blockq.supervisor.open_redis import join_commands
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import GROUPS, Plan
from blockq.supervisor.redis_server import RedisServer

log = logging.getLogger(__name__)


def read_plan(arguments: Arguments) -> Plan:
    return replace(Plan.read(arguments.read), log=arguments.read(LogSettings))


def say_default_model(arguments: Arguments) -> None:
    if "model" not in arguments.given(EngineSettings):
        log.info("using the default model, %s; --model chooses another", DEFAULT_MODEL)


@command(StorageSettings, OpenRedisSettings, GatewaySettings, *GROUPS.values(), JobsSettings)
def up_command(arguments: Arguments) -> int:
    interrupt_on_sigterm()
    gateway = arguments.read(GatewaySettings)
    gateway.check_exposure()  # the gateway would too, but only once the workers have started
    data_dir = arguments.read(StorageSettings).data_dir or str(default_data_dir())
    jobs = arguments.read(JobsSettings)
    plan = replace(
        read_plan(arguments),
        gateway=gateway,
        jobs=replace(jobs, job_store=jobs.job_store or str(make_private(job_store_dir(data_dir)))),
        data_dir=data_dir,
        open_redis=arguments.read(OpenRedisSettings).host_and_port,
    )
    if plan.open_redis and plan.queue.redis:
        raise SetupError(
            "--open-redis is for a Redis that `up` starts itself, so it cannot go with --redis or "
            "BLOCKQ_REDIS"
        )
    plan = plan.serving(arguments.typed("model") or [plan.engine.model])
    say_default_model(arguments)
    try:
        with Pipeline(plan) as pipeline:
            if pipeline.server:
                _describe(pipeline.server, plan)
            print(f"ready {pipeline.http} {pipeline.link.address.shown}", flush=True)
            if pipeline.server:
                _print_how_to_join(pipeline.server, plan)
            pipeline.wait()
    except KeyboardInterrupt:
        log.info("stopped")
    return 0


def _describe(server: RedisServer, plan: Plan) -> None:
    log.info("the queue is kept in %s", plan.data_dir)
    login = f"REDISCLI_AUTH={_content_of(server.opened.password_file)} " if server.opened else ""
    log.info("to look inside: %sredis-cli -s %s", login, shlex.quote(str(server.socket)))


def _print_how_to_join(server: RedisServer, plan: Plan) -> None:
    """Only a terminal is shown the password: anything else may be a log."""
    if not server.opened:
        return
    file, shown = open_url_file(server.socket), sys.stdout.isatty()
    needs = "" if shown else " that has a copy of this private file"
    print(f"# Redis is open on {server.opened.address}. To join a worker on a machine{needs}:")
    url = shlex.quote(server.opened.url) if shown else _content_of(file)
    print(*join_commands(plan, url), sep="\n", flush=True)


def _content_of(file: Path) -> str:
    return f'"$(cat {shlex.quote(str(file))})"'
