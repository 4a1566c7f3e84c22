"""What the sync and the async client share."""

from collections.abc import Mapping
from typing import Any

from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.sdk.portable_url import PortableUrl
from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.producer.sdk.ticket import Ticket
from blockq.producer.sdk.watcher import Watcher
from blockq.protocol.request import check_name
from blockq.protocol.result import RequestFailed, Result
from blockq.settings.folders import default_url
from blockq.store.link import Link
from blockq.store.queue.named_prompts import NamedPrompts


class Core:
    """A producer's use of one queue. It connects at the first call."""

    def __init__(self, url: str | None, queue: str, replicas: int = 0) -> None:
        self.link = Link(url or default_url(), queue)
        self.sender = Sender(self.link, replicas)
        self.watcher = Watcher(self.sender)
        self._named = NamedPrompts(self.link)
        self._made_from = (PortableUrl(self.link, given=bool(url)), queue, replicas)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled client holds only its address, and connects anew."""
        return Core, self._made_from

    def submit(self, fields: Mapping[str, Any]) -> Ticket:
        outgoing = Outgoing.of(with_image_data(fields))
        if refusal := self.sender.send([outgoing])[0]:
            raise refusal
        return self.ticket(outgoing.id, outgoing)

    def ticket(self, request_id: str, outgoing: Outgoing | None = None) -> Ticket:
        check_name("id", request_id)
        return Ticket(self.sender, self.watcher, request_id, outgoing)

    def add_prompt(self, name: str, text: str) -> None:
        self.link.retry(lambda: self._named.add(name, text))

    def list_prompts(self) -> dict[str, str]:
        return self.link.retry(self._named.all)

    def remove_prompt(self, name: str) -> bool:
        return self.link.retry(lambda: self._named.remove(name))

    def close(self) -> None:
        self.watcher.close()
        self.link.close()


def succeeded(result: Result) -> Result:
    if result.status != "done":
        raise RequestFailed(result)
    return result
