"""`blockq up`: every role, under one supervisor."""

import logging
import shlex
from dataclasses import replace

from blockq.cli.parser import Arguments, command
from blockq.cli.signals import interrupt_on_sigterm
from blockq.settings.commands import LogSettings, StorageSettings
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.settings.folders import default_data_dir
from blockq.settings.http import GatewaySettings, JobsSettings
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import GROUPS, Plan

log = logging.getLogger(__name__)


def read_plan(arguments: Arguments) -> Plan:
    return replace(Plan.read(arguments.read), log=arguments.read(LogSettings))


def say_default_model(arguments: Arguments) -> None:
    if "model" not in arguments.given(EngineSettings):
        log.info("using the default model, %s; --model chooses another", DEFAULT_MODEL)


@command(StorageSettings, GatewaySettings, *GROUPS.values(), JobsSettings)
def up_command(arguments: Arguments) -> int:
    interrupt_on_sigterm()
    gateway = arguments.read(GatewaySettings)
    gateway.check_exposure()  # the gateway would too, but only once the workers have started
    plan = replace(
        read_plan(arguments),
        gateway=gateway,
        jobs=arguments.read(JobsSettings),
        data_dir=arguments.read(StorageSettings).data_dir or str(default_data_dir()),
    )
    plan = plan.serving(arguments.typed("model") or [plan.engine.model])
    say_default_model(arguments)
    try:
        with Pipeline(plan) as pipeline:
            if pipeline.socket:
                log.info("the queue is kept in %s", plan.data_dir)
                log.info("to look inside: redis-cli -s %s", shlex.quote(str(pipeline.socket)))
            print(f"ready {pipeline.http} {pipeline.link.address.shown}", flush=True)
            pipeline.wait()
    except KeyboardInterrupt:
        log.info("stopped")
    return 0
