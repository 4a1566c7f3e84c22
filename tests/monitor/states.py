"""Puts a queue into the states that an operator meets."""

from blockq import codec
from blockq.request import Request
from tests.support.servers import eventually


def await_sealed(link, count):
    eventually(lambda: link.call("HLEN", link.keys["records"]) == count)


def bury(link, **fields):
    """A dead letter. tests/faults makes real ones, by killing workers."""
    sealed = codec.Sealed(codec.FORMAT, Request(**fields), 1000 * int(link.call("TIME")[0]))
    link.call("HSET", link.keys["dead"], fields["id"], codec.encode_sealed(sealed))


def send_in_the_past(link, seconds, inbox="in", **fields):
    accepted = 1000 * (int(link.call("TIME")[0]) - seconds)
    flat = [part for pair in fields.items() for part in pair]
    link.call("XADD", link.keys[inbox], f"{accepted}-0", *flat)


def send_many(link, count, tenants=1):
    stream = link.keys["in"]
    link.pipeline(
        [("XADD", stream, "*", "prompt", "a", "tenant", f"t{n % tenants}") for n in range(count)]
    )
