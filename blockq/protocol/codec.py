"""The stored forms of requests, pieces and results. docs/clients.md describes them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from operator import call, methodcaller
from typing import Any

import msgpack
import msgspec

from blockq.protocol import alike, limits, vectors
from blockq.protocol.errors import Code, InvalidRequest, SetupError, bad_field, shown
from blockq.protocol.fields import FIELDS, PROMPT_MAX_TOKENS, with_role, with_trait
from blockq.protocol.request import Request, parse_request, typed_fields
from blockq.protocol.result import Piece, Result, present_fields
from blockq.protocol.values import too_deep, too_many_values

FORMAT = 1
PACKED_FIELD = b"msgpack"

Flat = Sequence[bytes]  # a stream entry as Redis gives it: name, value, name, value, ...

_RESULT_TEXTS = frozenset(
    {"id", "status", "text", "finish_reason", "reasoning", "identity"}
    | {"error_code", "error", "error_field"}
)
_RESULT_FIELDS = {name.encode(): name for name in Result.__struct_fields__}
_to_json, _from_json = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_to_text = methodcaller("encode", "utf-8", "replace")
_ORDERED = with_trait("ordered")
_NOT_CONTENT = ("id", *with_role("storage"))
_ADDRESS = (*with_role("address"), "ttl")  # the fields that say where a result goes
_PACKED_ADDRESS = frozenset(map(msgpack.packb, _ADDRESS))
_pack = msgspec.msgpack.Encoder().encode
_canonical = msgspec.msgpack.Encoder(order="deterministic").encode


class Sealed(msgspec.Struct, array_like=True, frozen=True):
    """A request that is in a block, with what the aggregator found out about it."""

    format: int
    request: Request
    accepted_ms: int  # by Redis's clock
    prefix_digest: str = ""
    tokenizer_digest: str = ""  # whose ids `tokens` holds
    tokens: bytes = b""  # a msgpack array


class _AnySealed(msgspec.Struct, array_like=True):
    format: int
    request: dict[str, Any]


_sealed_decoder = msgspec.msgpack.Decoder(Sealed)
encode_sealed = msgspec.msgpack.Encoder().encode


def decode_sealed(payload: bytes) -> Sealed:
    """Raises InvalidRequest, also for a field that only a later release knows."""
    try:
        sealed = _sealed_decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeError) as error:
        for name in _sealed_fields(payload).keys() - FIELDS:
            problem = "is unknown to this worker, which is older than the sender: upgrade it"
            raise bad_field(name, problem, Code.UNKNOWN_FIELD) from None
        raise InvalidRequest(f"the stored request is damaged: {error}", Code.MALFORMED) from None
    check_format(sealed.format)
    return sealed


def salvage_sealed(request_id: str, payload: bytes) -> Request:
    """Like `salvage`, whether or not the request can be decoded."""
    return salvage(_sealed_fields(payload) | {"id": request_id})


def _sealed_fields(payload: bytes) -> dict[str, Any]:
    try:
        return msgspec.msgpack.decode(payload, type=_AnySealed).request
    except (msgspec.DecodeError, UnicodeError):
        return {}


def check_format(format: int) -> None:
    if format > FORMAT:
        raise SetupError(f"this queue holds format {format}, newer than {FORMAT}: upgrade blockq")


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def fingerprint(request: Request) -> str:
    """Equal for equal content, however it was sent, and in releases that have more fields.

    The order of a schema's keys is that of the answer's. It adds a part after a dot; see `same`
    in moves.lua.
    """
    fields = request.fields()
    for name in _NOT_CONTENT:
        fields.pop(name, None)
    if request.max_tokens == PROMPT_MAX_TOKENS:  # stored fingerprints leave it out of a chat too
        del fields["max_tokens"]
    content = digest(_canonical(fields))
    if fields.keys().isdisjoint(_ORDERED):
        return content
    return f"{content}.{digest(_pack([fields[name] for name in _ORDERED if name in fields]))}"


def encode_entry(request: Request) -> bytes:
    """The value of the one field that the SDK adds to an inbox."""
    packed = _pack({"v": FORMAT, **request.fields()})
    if len(packed) > limits.REQUEST_BYTES:
        raise too_large(len(packed))
    return packed


def too_large(size: int, field: str | None = None) -> InvalidRequest:
    most = f", most of them in field {shown(field)}" if field else ""
    message = f"the request has {size} bytes{most}; the limit is {limits.REQUEST_BYTES}"
    return InvalidRequest(message, Code.TOO_LARGE, field)


def decode_entry(flat: Flat) -> Request:
    """Read an inbox entry: flat text fields, or one msgpack field. Raises InvalidRequest."""
    if len(flat) == 2 and flat[0] == PACKED_FIELD and (parts := alike.parted(flat[1])):
        shared, own = parts
        if example := _example(shared):
            return msgspec.structs.replace(example, **own)
    return _check_entry(flat)


@lru_cache(16)
def _example(packed: bytes) -> Request | None:
    try:
        return _check_entry([PACKED_FIELD, packed])
    except InvalidRequest:
        return None


def _check_entry(flat: Flat) -> Request:
    fields: dict[Any, Any] = {}
    texts: dict[str, str] = {}
    for raw_name, value in zip(flat[::2], flat[1::2], strict=True):
        if raw_name == PACKED_FIELD:
            fields.update(_unpack(value))
            continue
        name = raw_name.decode(errors="replace")
        if name in texts:
            raise bad_field(name, "is given twice")
        try:
            texts[name] = value.decode()
        except UnicodeDecodeError:
            message = "is not valid UTF-8"
            raise bad_field(name, message, Code.MALFORMED) from None
    if texts:
        fields.update(typed_fields(texts))
    if "embed" in texts:  # who writes flat text, as redis-cli does, can read text
        fields.setdefault("encoding_format", "float")
    if (format := fields.pop("v", FORMAT)) not in (FORMAT, str(FORMAT)):
        message = f"is {shown(format)}; this release reads format {FORMAT}"
        raise bad_field("v", message, Code.UNSUPPORTED)
    return parse_request(fields)


def salvage_entry(flat: Flat) -> Request:
    """What can be read of a bad entry, so that its error still finds its sender."""
    fields: dict[Any, Any] = {}
    for name, value in zip(flat[::2], flat[1::2], strict=True):
        try:
            if name == PACKED_FIELD:
                fields.update(_address_in(value))
            elif name.decode() in _ADDRESS:
                fields.update(typed_fields({name.decode(): value.decode()}))
        except (InvalidRequest, UnicodeDecodeError):
            continue
    return salvage(fields)


def salvage(fields: Mapping[Any, Any]) -> Request:
    """Of the fields of a bad request, the valid ones that say where its error goes."""
    kept = {}
    for name in _ADDRESS:
        try:
            kept[name] = getattr(parse_request({"prompt": "-", name: fields.get(name)}), name)
        except InvalidRequest:
            continue
    return Request(**kept)


def _address_in(packed: bytes) -> Iterator[tuple[str, Any]]:
    """Skips the other fields, since it may be one of them that cannot be unpacked."""
    unpacker = msgpack.Unpacker(unicode_errors="surrogateescape")
    with suppress(ValueError, TypeError, msgpack.UnpackException):
        unpacker.feed(packed)
        for _ in range(unpacker.read_map_header()):
            start = unpacker.tell()
            unpacker.skip()
            middle = unpacker.tell()
            unpacker.skip()
            if packed[start:middle] in _PACKED_ADDRESS:
                with suppress(InvalidRequest):
                    yield from _unpack(b"\x81" + packed[start : unpacker.tell()]).items()


def _unpack(packed: bytes) -> dict[Any, Any]:
    containers = values = 0

    def counted(container: Sized) -> object:
        nonlocal containers, values
        containers, values = containers + 1, values + len(container)
        if containers > limits.VALUES or values > limits.VALUES + limits.TOKEN_IDS:
            raise too_many_values("msgpack")
        return container

    try:
        # Broken UTF-8 becomes surrogates, which `parse_request` reports with the field's name.
        fields = msgpack.unpackb(
            packed,
            unicode_errors="surrogateescape",
            list_hook=counted,
            object_hook=counted,
            max_array_len=min(len(packed), limits.TOKEN_IDS),
            max_map_len=min(len(packed), limits.VALUES),
        )
    except InvalidRequest:
        raise
    except msgpack.StackError:
        raise too_deep("msgpack") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        if "exceeds max_" in str(error) and len(packed) > limits.VALUES:
            raise too_many_values("msgpack") from None
        message = f"is not valid msgpack: {str(error)[:80] or 'bad format'}"
        raise bad_field("msgpack", message, Code.MALFORMED) from None
    if not isinstance(fields, dict):
        raise bad_field("msgpack", "must hold a map of fields", Code.MALFORMED)
    return fields


def encode_result(result: Result, encoding: vectors.Encoding = "bytes") -> list[str | bytes]:
    fields = present_fields(result)
    vector = fields.pop("embedding", None)
    flat: list[str | bytes] = [b""] * (2 * len(fields))
    flat[::2] = names = tuple(fields)
    flat[1::2] = map(call, _writers(names), fields.values())
    if vector is not None:
        flat += "embedding", vectors.encode(vector, encoding), "encoding_format", encoding
    if result.identity:
        flat += "identity", result.identity
    flat += "v", str(FORMAT)
    return flat


@lru_cache(256)
def _writers(names: tuple[str, ...]) -> list[Callable[[Any], bytes]]:
    return [_to_text if name in _RESULT_TEXTS else _to_json for name in names]


def decode_result(flat: Flat) -> Result:
    """Fields that a later release added are skipped."""
    stored, values = tuple(flat[::2]), flat[1::2]
    known, names, readers = _readers(stored)
    fields = dict(zip(names, map(call, readers, compress(values, known))))  # noqa: B905
    if "embedding" in fields:
        encoding = values[stored.index(b"encoding_format")].decode()
        fields["embedding"] = vectors.decode(fields["embedding"], encoding)
    return Result(**fields)


@lru_cache(256)
def _readers(stored: tuple[bytes, ...]) -> tuple[list[bool], list[str], list[Callable[..., Any]]]:
    """Which of these fields are known, and the name and the reader of each that is."""
    names = [_RESULT_FIELDS[name] for name in stored if name in _RESULT_FIELDS]
    readers: dict[str, Any] = dict.fromkeys(_RESULT_TEXTS, bytes.decode) | {"embedding": bytes}
    known = [name in _RESULT_FIELDS for name in stored]
    return known, names, [readers.get(name, _from_json) for name in names]


def encode_piece(piece: Piece) -> list[str | bytes]:
    flat: list[str | bytes] = ["text", piece.text.encode(errors="replace")]
    flat += "token_ids", msgspec.json.encode(piece.token_ids)
    if piece.index:
        flat += "index", str(piece.index)
    if piece.logprobs is not None:
        flat += "logprobs", msgspec.json.encode(piece.logprobs)
    if piece.reasoning:
        flat += "reasoning", piece.reasoning.encode(errors="replace")
    if piece.tool_calls:
        flat += "tool_calls", msgspec.json.encode(piece.tool_calls)
    return flat


def decode_piece(flat: Flat) -> Piece:
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    return Piece(
        text=fields.get(b"text", b"").decode(errors="replace"),
        index=int(fields.get(b"index", 0)),
        token_ids=msgspec.json.decode(fields.get(b"token_ids", b"[]")),
        logprobs=msgspec.json.decode(fields.get(b"logprobs", b"null")),
        reasoning=fields.get(b"reasoning", b"").decode(errors="replace"),
        tool_calls=msgspec.json.decode(fields.get(b"tool_calls", b"[]")),
    )
