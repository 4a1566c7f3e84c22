"""Each role as a process of its own."""

from blockq.cli.connect import open_link, queue_settings
from blockq.cli.parser import Arguments, command
from blockq.cli.signals import stop_on_signals
from blockq.settings.engine import EngineSettings
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import AggregatorSettings, SharingSettings, WorkerSettings
from blockq.settings.runner import JobsSettings


@command(AggregatorSettings)
def aggregator_command(arguments: Arguments) -> int:
    stop = stop_on_signals()
    from blockq.aggregator.service import run_aggregator

    run_aggregator(open_link(arguments), arguments.read(AggregatorSettings), stop)
    return 0


@command(EngineSettings, WorkerSettings, SharingSettings)
def worker_command(arguments: Arguments) -> int:
    stop = stop_on_signals()
    from blockq.worker.service import run_worker

    engine, worker = arguments.read(EngineSettings), arguments.read(WorkerSettings)
    run_worker(open_link(arguments), engine, worker, stop, arguments.read(SharingSettings))
    return 0


@command(GatewaySettings)
def serve_command(arguments: Arguments) -> int:
    stop = stop_on_signals()
    from blockq.producer.gateway.server import run_gateway

    run_gateway(queue_settings(arguments), arguments.read(GatewaySettings), stop)
    return 0


@command(JobsSettings)
def jobs_command(arguments: Arguments) -> int:
    stop = stop_on_signals()
    from blockq.producer.runner.service import run_jobs

    run_jobs(queue_settings(arguments), arguments.read(JobsSettings), stop)
    return 0
