"""Sends webhooks when they are due. Each host has its own threads, and delays no other."""

import logging
import threading
from contextlib import suppress

import msgspec

from blockq.producer.runner.loops import Loops
from blockq.producer.runner.rq_view import RqView
from blockq.producer.runner.webhooks import NotDelivered, Webhooks
from blockq.producer.sdk.core import Core
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, Code, InvalidRequest
from blockq.protocol.result import error_result
from blockq.store import webhook_hosts, webhook_schedule
from blockq.store.queue.results import DueWebhook, due_webhooks, webhook_is_taken
from blockq.store.webhook_schedule import Webhook

log = logging.getLogger(__name__)

RETRY_SECONDS = [1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400]

_THREADS_PER_HOST = 8
_SHARED_THREADS = 64  # beyond these, a host gets only one
_MOST_THREADS = 256
_LOOK_SECONDS = 0.2


class Deliveries:
    def __init__(self, core: Core, webhooks: Webhooks, loops: Loops, view: RqView | None) -> None:
        self._core, self._link = core, core.link
        self._webhooks, self._loops, self._view = webhooks, loops, view
        self._threads: dict[threading.Thread, str] = {}  # each with its host
        self._added = threading.Event()

    def start(self) -> None:
        self._loops.start(self._schedule_new)
        self._loops.start(self._start_threads)

    def _schedule_new(self) -> None:
        for due in due_webhooks(self._link, 1000):
            try:
                host = self._webhooks.hosts.check(due.url)
            except InvalidRequest as error:  # it was accepted before the queue knew these hosts
                log.warning("the webhook of request %r is dropped: %s", due.request_id, error)
                webhook_hosts.note_drop(self._link)
                webhook_is_taken(self._link, due)
            else:
                webhook_schedule.add(self._link, self._with_result(due, host), entry=due.entry)
                self._added.set()

    def _with_result(self, due: DueWebhook, host: str) -> Webhook:
        expired = "the request has ended, but its result has expired since"
        (found,) = self._core.sender.results([due.request_id])
        result = found or error_result(due.request_id, Code.NOT_FOUND, expired)
        return Webhook(
            id="msg_" + codec.digest(" ".join([self._link.keys["webhooks"], *due]).encode()),
            host=host,
            url=due.url,
            body=msgspec.json.encode(result.to_dict()).decode(),
            description=f"the webhook of request {due.request_id!r}",
        )

    def _start_threads(self) -> None:
        self._added.clear()
        self._threads = {each: host for each, host in self._threads.items() if each.is_alive()}
        for host, due in webhook_schedule.due_counts(self._link).items():
            running = [*self._threads.values()].count(host)
            for number in range(running, min(running + due, _THREADS_PER_HOST)):
                if len(self._threads) < (_SHARED_THREADS if number else _MOST_THREADS):
                    thread = threading.Thread(target=self._send_due, args=(host,), daemon=True)
                    self._threads[thread] = host
                    thread.start()
        self._added.wait(_LOOK_SECONDS)
        if self._loops.stop.is_set():
            for thread in self._threads:
                thread.join()

    def _send_due(self, host: str) -> None:
        with self._loops.logging_errors():
            while not self._loops.stop.is_set():
                if not (webhook := webhook_schedule.take(self._link, host)):
                    return
                self._send(webhook)

    def _send(self, webhook: Webhook) -> None:
        try:
            self._webhooks.deliver(webhook.id, webhook.url, webhook.body)
        except Exception as error:  # whatever it is, the tries must come to an end
            self._retry_or_give_up(webhook, error)
        else:
            webhook_schedule.remove(self._link, webhook)
            with suppress(BlockqError):  # a full server takes no counts
                webhook_hosts.note_delivery(self._link, webhook.host)

    def _retry_or_give_up(self, webhook: Webhook, error: Exception) -> None:
        retried = webhook.failures < len(RETRY_SECONDS)
        then = "it will be retried" if retried else "giving up"
        trace = None if isinstance(error, BlockqError) else error
        log.warning("%s failed: %s; %s", webhook.description, error, then, exc_info=trace)
        if isinstance(error, NotDelivered):
            with suppress(BlockqError):
                webhook_hosts.note_failure(self._link, webhook.host, str(error))
        if retried:
            failed = msgspec.structs.replace(webhook, failures=webhook.failures + 1)
            webhook_schedule.put_off(self._link, failed, RETRY_SECONDS[webhook.failures])
            return
        if self._view:
            self._view.keep_failed(webhook, str(error))
        webhook_schedule.remove(self._link, webhook)
