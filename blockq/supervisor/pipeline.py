"""A whole pipeline on this machine, from its start until it is ready, and to its end."""

import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from redis import RedisError

from blockq.protocol.errors import BlockqError, QueueFull, SetupError, Unavailable
from blockq.settings.folders import socket_url
from blockq.settings.http import GatewaySettings
from blockq.settings.temporary import TemporaryFolder
from blockq.settings.variables import as_variables
from blockq.store import webhook_hosts
from blockq.store.durability import risks
from blockq.store.keys import check_queue_name
from blockq.store.link import Link
from blockq.store.queue.models import read_catalog, remove_model
from blockq.store.queue.roster import (
    live_aggregators,
    live_workers,
    supervisor_is_here,
    tokenizer_is_loaded,
)
from blockq.supervisor.child import Child
from blockq.supervisor.plan import Plan
from blockq.supervisor.ports import free_port, from_here, host_and_port, listens
from blockq.supervisor.redis_server import RedisServer
from blockq.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

_HAND_BACK_SECONDS = 10.0
_LAST_WRITE_SECONDS = 30.0
_REMINDER_SECONDS = 30.0


class Pipeline:
    """Entering returns once every role is ready, or raises SetupError with a role's message."""

    url: str
    link: Link
    supervisor: Supervisor

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.server: RedisServer | None = None  # its own
        self.http: str | None = None
        self._cleanup = ExitStack()
        self._redis: list[Child] = []
        self._roles: list[Child] = []

    def __enter__(self) -> Self:
        with self._cleanup as cleanup:
            self._start(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def pids(self) -> dict[str, int]:
        """By name: redis, aggregator, worker (or worker-1, worker-2, ...), gateway and jobs."""
        running = ((child.name, child.process) for child in self.supervisor.children)
        return {name: process.pid for name, process in running if process}

    def wait(self) -> None:
        """Until a role meets a set-up error, which this raises.

        Meanwhile it gives signs of life, by which a status can tell when this process is frozen.
        """
        while not self.supervisor.failed.is_set():
            with suppress(BlockqError, RedisError):  # the roles report an outage
                supervisor_is_here(self.link, list(self._registered().values()))
            self.supervisor.failed.wait(1)
        self.supervisor.check()

    def _start(self, cleanup: ExitStack) -> None:
        plan = self.plan
        check_queue_name(plan.queue.queue)  # before anything is started
        if gateway := plan.gateway:
            port = free_port(gateway.host, gateway.port, "--port or --host")
            gateway = replace(gateway, port=port)
        self.server = server = (
            None if plan.queue.redis else RedisServer(plan.data_dir, plan.open_redis)
        )
        if server:
            cleanup.callback(server.close)
            if plan.gateway:  # a script's private pipeline is for nobody else
                server.announce()
        self.url = socket_url(server.socket) if server else str(plan.queue.redis)
        self.link = Link(self.url, plan.queue.queue)
        cleanup.callback(self.link.close)
        self.supervisor = Supervisor(server.folder if server and server.temporary else None)
        cleanup.callback(self._stop)

        if server:
            self._redis = [Child("redis", server.command, None, [server.lock], logging.DEBUG)]
            self.supervisor.add(self._redis[0])
            self._await("Redis", lambda: bool(self.link.call("PING")))
        else:
            self.link.retry(lambda: self.link.call("PING"))

        jobs = plan.jobs
        if server or jobs:  # nobody else sends the webhooks of a Redis of its own
            hosts = webhook_hosts.AllowedHosts(jobs.webhook_hosts if jobs else None)
            with suppress(QueueFull):  # the job runner does it again
                self.link.retry(lambda: webhook_hosts.publish(self.link, hosts))
        if plan.data_dir and server:
            self._retire_other_models()
        environments = plan.worker_environments(self._cores_file(server, cleanup))
        for number, environment in enumerate(environments, 1):
            self._add(f"worker-{number}" if environments[1:] else "worker", "worker", environment)
        if plan.extra_models:  # so that the aggregator knows what each can do before it chooses
            self._await("the models to download or load", self._roles_are_registered)
        self._add("aggregator", "aggregator", as_variables(plan.aggregator))
        if gateway:
            self._add("gateway", "serve", as_variables(gateway))
        if jobs:
            self._add("jobs", "jobs", as_variables(jobs))

        self._await("the model to download or load", self._roles_are_registered)
        self._await("the aggregator", self._tokenizers_are_loaded)
        if gateway:
            self._await("the gateway", lambda: listens(gateway.host, gateway.port))
            self.http = gateway_url(gateway)
        self.supervisor.settled = True

    def _cores_file(self, server: RedisServer | None, cleanup: ExitStack) -> str | None:
        if not self.plan.extra_models:
            return None
        folder = server.folder if server else cleanup.enter_context(TemporaryFolder())
        return os.path.join(folder, "cores")

    def _retire_other_models(self) -> None:
        """Those of an earlier start. Nobody else serves a Redis that has only just been started."""
        for partition, model in self.link.retry(lambda: read_catalog(self.link)).models.items():
            if partition in self.plan.engines or not remove_model(self.link, partition, True):
                continue
            waiting = f"requests wait for {model.name!r} as an extra model"
            if model.name == self.plan.engine.model:
                raise SetupError(f"{waiting}: until they are done, give another --model before it")
            log.warning("%s, and will until it is given with --model again", waiting)

    def _tokenizers_are_loaded(self) -> bool:
        return all(tokenizer_is_loaded(self.link, partition) for partition in self.plan.engines)

    def _stop(self) -> None:
        kept = self.plan.queue.redis or self.plan.data_dir
        # A role that is still loading would not notice the request to stop, and has no work.
        tidies_up = kept or self.plan.engine.prompt_cache_dir
        orderly = self.supervisor.settled and (tidies_up or self.plan.runs_vllm)
        stages = [(self._roles, _HAND_BACK_SECONDS if orderly else 0.0)]
        self.supervisor.close([*stages, (self._redis, _LAST_WRITE_SECONDS if kept else 0.0)])

    def _add(self, name: str, command: str, variables: Mapping[str, str]) -> None:
        # Settings go by the environment, since any user of the machine can read a command line.
        queue = replace(self.plan.queue, redis=self.url)
        environment = {
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            **os.environ,
            **as_variables(queue, replace(self.plan.log, log_format="json")),
            **variables,
        }
        # With -P, a stray `redis.py` in the user's folder is not imported.
        child = Child(name, [sys.executable, "-P", "-m", "blockq", command], environment)
        if self.server:  # a Redis with no folder is meant not to persist
            child.muted = risks({"aof_enabled": "0"})
        self._roles.append(child)
        self.supervisor.add(child)

    def _registered(self) -> dict[str, str]:
        """For each worker and aggregator that is at work, the name by which the queue knows it."""
        names = [worker.name for worker in live_workers(self.link)] + live_aggregators(self.link)
        children = {f"{socket.gethostname()}:{pid}": child for child, pid in self.pids.items()}
        return {child: name for name in names if (child := children.get(name.rpartition(":")[0]))}

    def _roles_are_registered(self) -> bool:
        roles = {
            each.name for each in self._roles if each.name.startswith(("worker", "aggregator"))
        }
        return roles <= self._registered().keys()

    def _await(self, what: str, ready: Callable[[], bool]) -> None:
        pause, remind_at = 0.005, time.monotonic() + _REMINDER_SECONDS
        while True:
            self.supervisor.check()
            with suppress(Unavailable):
                if ready():
                    return
            if time.monotonic() >= remind_at:
                remind_at += _REMINDER_SECONDS
                log.info("still waiting for %s", what)
            time.sleep(pause)
            pause = min(2 * pause, 0.04)


def gateway_url(gateway: GatewaySettings) -> str:
    """As seen from its own machine."""
    return f"http://{host_and_port(from_here(gateway.host), gateway.port)}"
