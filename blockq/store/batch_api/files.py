"""The files of the Files API. Their content is kept in chunks, so nobody holds a whole file."""

from collections.abc import Iterator, Sequence

import msgspec

from blockq.protocol.errors import BlockqError
from blockq.store.batch_api import catalog
from blockq.store.batch_api.catalog import FileKeys
from blockq.store.link import Command, Link
from blockq.store.queue import view

ID_PREFIX = "file-"
CHUNK_BYTES = (256 << 10) - 64  # with Redis's header, just inside a size class of its allocator

_UPLOAD_SECONDS = 3600  # how long the chunks of a gateway that died mid-upload stay


class File(msgspec.Struct, frozen=True, kw_only=True):
    format: int = catalog.FORMAT
    id: str
    tenant: str
    filename: str
    purpose: str
    created_at: int
    expires_at: int
    size: int
    chunks: int


class ContentLost(BlockqError):
    def __init__(self, file_id: str) -> None:
        super().__init__(f"Redis no longer has all the content of {file_id}")


class Files:
    """Every call makes one try, and is safe to repeat."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def keys(self, file_id: str) -> FileKeys:
        return FileKeys(*(self._link.keys[f"file:{kind}:{file_id}"] for kind in FileKeys._fields))

    def write(self, tenant: str, file_id: str, index: int, chunk: bytes) -> None:
        content, uploads = self.keys(file_id).content, self._uploads(tenant)
        size = index * CHUNK_BYTES + len(chunk)
        commands: list[Command] = [
            ("HSET", content, index, chunk),
            ("HSET", uploads, file_id, size),
        ]
        self._link.pipeline(
            commands + [("EXPIRE", key, _UPLOAD_SECONDS) for key in (content, uploads)]
        )

    def discard(self, tenant: str, file_id: str) -> None:
        """Drop the chunks of an upload that failed."""
        content = self.keys(file_id).content
        self._link.pipeline([("UNLINK", content), ("HDEL", self._uploads(tenant), file_id)])

    def uploads(self, tenant: str) -> dict[str, int]:
        """The bytes that have come so far, by the id of each file that is not yet published."""
        sizes = view.counters(self._link.call("HGETALL", self._uploads(tenant)))
        for file_id in list(sizes):
            if not self._link.call("EXISTS", self.keys(file_id).content):  # its gateway has died
                self.discard(tenant, file_id)
                del sizes[file_id]
        return dict(sizes)

    def publish(self, file: File) -> None:
        """Make a file visible, once its chunks are written."""
        keys = self.keys(file.id)
        complete, commands = ("HLEN", keys.content), self.publishing(file)
        commands.append(("HDEL", self._uploads(file.tenant), file.id))
        if not catalog.transact(self._link, complete, file.chunks, commands, [keys], True):
            raise ContentLost(file.id)

    def publishing(self, file: File) -> list[Command]:
        record = msgspec.json.encode(file)
        return [
            ("SET", self.keys(file.id).record, record, "EX", file.expires_at - file.created_at),
            *catalog.listing(self._index(file.tenant), ID_PREFIX, file.id),
        ]

    def get(self, tenant: str, file_id: str) -> File | None:
        (file,) = self._load([file_id])
        return file if file and file.tenant == tenant else None

    def of(self, tenant: str, after: str | None, newest_first: bool) -> Iterator[File]:
        return catalog.walk(self._link, self._index(tenant), self._load, after, newest_first)

    def delete(self, file: File) -> None:
        keys = self.keys(file.id)
        commands = [("DEL", keys.record), ("ZREM", self._index(file.tenant), file.id)]
        catalog.transact(self._link, ("EXISTS", keys.record), 1, commands, [keys], True)

    def read(self, file_id: str, indexes: Sequence[int]) -> bytes:
        chunks = self._link.call("HMGET", self.keys(file_id).content, *indexes)
        if None in chunks:
            raise ContentLost(file_id)
        return b"".join(chunks)

    def _index(self, tenant: str) -> str:
        return self._link.keys[f"files:of:{tenant}"]

    def _uploads(self, tenant: str) -> str:
        return self._link.keys[f"files:uploads:{tenant}"]

    def _load(self, ids: list[str]) -> list[File | None]:
        records = self._link.call("MGET", *(self.keys(file_id).record for file_id in ids))
        return [catalog.decode(record, File) if record else None for record in records]
