"""Sends webhooks when they are due. No host delays another, and no tenant another."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from blockq.producer.openai import large_lists
from blockq.producer.runner.loops import Loops
from blockq.producer.runner.rq_view import FAILED_SECONDS, RqView
from blockq.producer.runner.webhooks import NotDelivered, Webhooks
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, Code, InvalidRequest, QueueFull
from blockq.protocol.result import Result, error_result
from blockq.store import webhook_hosts, webhook_schedule
from blockq.store.keys import BEFORE_RESULT, RESULT_ENTRY
from blockq.store.link import Link
from blockq.store.queue.results import (
    DueWebhook,
    due_webhooks,
    read_entries,
    read_results,
    webhook_is_taken,
)
from blockq.store.webhook_schedule import Webhook, WebhookLane

log = logging.getLogger(__name__)

RETRY_SECONDS = [1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400]

_THREADS_PER_LANE = 8
_SHARED_THREADS = 64  # beyond these, a lane gets only one
_MOST_THREADS = 256  # beyond these, a tenant gets only one
_LARGE_BYTES = 1 << 20  # of a result. A tenant's larger ones are sent one at a time, and not copied
_RQ_JOB_BYTES = 2048  # beside its body
_LOOK_SECONDS = 0.2


class Deliveries:
    def __init__(
        self, link: Link, webhooks: Webhooks, loops: Loops, view: RqView | None, quota_mb: float
    ) -> None:
        self._link, self._quota = link, quota_mb * 2**20
        self._webhooks, self._loops, self._view = webhooks, loops, view
        self._threads: dict[threading.Thread, WebhookLane] = {}
        self._added = threading.Event()

    def start(self) -> None:
        self._loops.start(self._schedule_new)
        self._loops.start(self._start_threads)

    def _schedule_new(self) -> None:
        for due in due_webhooks(self._link, 1000):
            try:
                webhook = self._webhook_for(due)
            except InvalidRequest as error:
                log.warning("the webhook of request %r is dropped: %s", due.request_id, error)
                webhook_is_taken(self._link, due)
                webhook_hosts.note_drop(self._link)
            else:
                webhook_schedule.add(self._link, webhook, entry=due.entry)
                self._added.set()

    def _webhook_for(self, due: DueWebhook) -> Webhook:
        """Copies of results may fill half of the quota. Raises InvalidRequest."""
        host = self._webhooks.hosts.check(due.url)  # it may have been accepted before this list
        room = self._quota - webhook_schedule.stored_bytes(self._link, due.tenant)
        if room <= 0:
            raise InvalidRequest(f"those of tenant {due.tenant!r} have filled --max-webhooks-mb")
        found = read_entries(self._link, {due.request_id: BEFORE_RESULT}, 1).get(due.request_id)
        stored = found[0][1] if found and found[0][0] == RESULT_ENTRY else []
        is_large = sum(map(len, stored)) > _LARGE_BYTES
        body = ""
        if not is_large and room > self._quota / 2:
            body = _body(due.request_id, codec.decode_result(stored) if stored else None).decode()
        named = [self._link.keys["webhooks"], due.entry, due.request_id, due.url]
        return Webhook(
            id="msg_" + codec.digest(" ".join(named).encode()),
            host=host,
            url=due.url,
            body=body,
            description=f"the webhook of request {due.request_id!r}",
            tenant=due.tenant,
            request_id=due.request_id,
            is_large=is_large,
        )

    def _start_threads(self) -> None:
        self._added.clear()
        self._threads = {each: lane for each, lane in self._threads.items() if each.is_alive()}
        for lane, due in webhook_schedule.due_counts(self._link).items():
            for _ in range(due):
                if not has_room(lane, [*self._threads.values()]):
                    break
                thread = threading.Thread(target=self._send_due, args=(lane,), daemon=True)
                self._threads[thread] = lane
                thread.start()
        self._added.wait(_LOOK_SECONDS)
        if self._loops.stop.is_set():
            for thread in self._threads:
                thread.join()

    def _send_due(self, lane: WebhookLane) -> None:
        with self._loops.logging_errors():
            while not self._loops.stop.is_set():
                if not (webhook := webhook_schedule.take(self._link, lane)):
                    return
                self._send(webhook)

    def _send(self, webhook: Webhook) -> None:
        request_id = webhook.request_id
        body = webhook.body.encode() or _body(
            request_id,
            read_results(self._link, [request_id], large_lists.decode_result).get(request_id),
        )
        try:
            self._webhooks.deliver(webhook.id, webhook.url, body)
        except Exception as error:  # whatever it is, the tries must come to an end
            self._retry_or_give_up(webhook, body, error)
        else:
            webhook_schedule.remove(self._link, webhook)
            with suppress(BlockqError):  # a full server takes no counts
                webhook_hosts.note_delivery(self._link, webhook.host)

    def _retry_or_give_up(self, webhook: Webhook, body: bytes, error: Exception) -> None:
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
        if self._view and self._may_keep(webhook, len(body)):
            self._view.keep_failed(msgspec.structs.replace(webhook, body=body.decode()), str(error))
        webhook_schedule.remove(self._link, webhook)

    def _may_keep(self, webhook: Webhook, size: int) -> bool:
        size += _RQ_JOB_BYTES
        with suppress(QueueFull):
            kept = webhook_schedule.charge_failed(self._link, webhook.tenant, size, FAILED_SECONDS)
            if kept <= self._quota:
                return True
        log.warning("%s is not kept in RQ's failed registry: there is no room", webhook.description)
        return False


def has_room(lane: WebhookLane, running: Sequence[WebhookLane]) -> bool:
    """Whether it gets one more thread. `running` has the lane of each thread."""
    own = [each for each in running if each.tenant == lane.tenant]
    if lane.size and any(each.size for each in own):
        return False
    if lane in own:
        return own.count(lane) < _THREADS_PER_LANE and len(running) < _SHARED_THREADS
    return not own or len(running) < _MOST_THREADS


def _body(request_id: str, result: Result | None) -> bytes:
    expired = "the request has ended, but its result has expired since"
    result = result or error_result(request_id, Code.NOT_FOUND, expired)
    return msgspec.json.encode(result.to_dict())
