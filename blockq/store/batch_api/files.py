"""The files of the Files API. Their content is kept in chunks, so nobody holds a whole file."""

from collections.abc import Iterator, Sequence

import msgspec

from blockq.protocol.errors import BlockqError
from blockq.store.batch_api import catalog
from blockq.store.batch_api.transaction import LEAST_BYTES, Charge, FileKeys, Quota, transact
from blockq.store.link import Command, Link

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

    def charge(self, seconds: int = catalog.KEEP_SECONDS) -> Charge:
        return Charge(self.id, max(self.size, LEAST_BYTES), seconds)


class ContentLost(BlockqError):
    def __init__(self, file_id: str) -> None:
        super().__init__(f"Redis no longer has all the content of {file_id}")


class Files:
    """Every call makes one try, and is safe to repeat."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def keys(self, file_id: str) -> FileKeys:
        keys = (self._link.keys[f"file:{kind}:{file_id}"] for kind in FileKeys._fields[1:])
        return FileKeys(file_id, *keys)

    def reserve(self, tenant: str, file_id: str, size: int, quota: Quota) -> None:
        """Charge an upload before its chunks are written. Raises OverQuota."""
        unpublished = ("EXISTS", self.keys(file_id).record)
        charges = [Charge(file_id, max(size, LEAST_BYTES), _UPLOAD_SECONDS)]
        transact(self._link, tenant, unpublished, 0, charges=charges, quota=quota)

    def write(self, file_id: str, index: int, chunk: bytes) -> None:
        content = self.keys(file_id).content
        self._link.pipeline([("HSET", content, index, chunk), ("EXPIRE", content, _UPLOAD_SECONDS)])

    def discard(self, tenant: str, file_id: str) -> None:
        """Drop the chunks and the charge of an upload that failed."""
        keys = self.keys(file_id)
        transact(self._link, tenant, ("EXISTS", keys.record), 0, files=[keys])

    def publish(self, file: File) -> None:
        """Make a file visible, once its chunks are written."""
        keys, charges = self.keys(file.id), [file.charge()]
        change = ("HLEN", keys.content), file.chunks, self.publishing(file)
        if not transact(self._link, file.tenant, *change, files=[keys], charges=charges):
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
        transact(self._link, file.tenant, ("EXISTS", keys.record), 1, commands, files=[keys])

    def read(self, file_id: str, indexes: Sequence[int]) -> bytes:
        chunks = self._link.call("HMGET", self.keys(file_id).content, *indexes)
        if None in chunks:
            raise ContentLost(file_id)
        return b"".join(chunks)

    def _index(self, tenant: str) -> str:
        return self._link.keys[f"files:of:{tenant}"]

    def _load(self, ids: list[str]) -> list[File | None]:
        records = self._link.call("MGET", *(self.keys(file_id).record for file_id in ids))
        return [catalog.decode(record, File) if record else None for record in records]
