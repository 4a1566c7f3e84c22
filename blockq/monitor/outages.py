"""Why Redis cannot be used and what to do, in words that leave out its address."""

from blockq.protocol.errors import QueueFull, SetupError, Unavailable

DISK_FULL = (
    "Redis cannot write to its disk, and refuses all work until it can: free space in its folder."
)
READ_ONLY = "Redis is a read-only replica: wait for the failover, or correct --redis."
NO_REPLICAS = "Redis has too few replicas to take writes: start them."

# The first entry whose words are in the text of the error applies.
_UNAVAILABLE = {
    "misconf ": DISK_FULL,
    "is loading": "Redis is loading its data after a restart: wait for it.",
    "read only": READ_ONLY,
    " replicas": NO_REPLICAS,
    "timeout ": (
        "Redis does not answer, so it is frozen, overloaded or cut off: "
        "resume or restart it, or the `blockq up` that runs it."
    ),
    "": "blockq cannot reach Redis: start it or `blockq up`, or correct --redis.",
}
_REFUSED = "blockq may not use Redis: correct the user, password or certificate in --redis."
_FULL = "Redis is at its maxmemory: send this again later."


def public_words(error: Exception) -> str:
    """What a caller may be told. The errors of a Link name the server, and so do their causes."""
    text = str(error).lower()
    if isinstance(error, Unavailable):
        return next(words for mark, words in _UNAVAILABLE.items() if mark in text)
    if isinstance(error, SetupError) and not text.endswith("upgrade blockq"):
        return _REFUSED
    return _FULL if isinstance(error, QueueFull) and "maxmemory" in text else str(error)


def operator_words(error: Unavailable) -> str:
    """For a terminal, where the address and the cause belong."""
    return f"{public_words(error)} ({error})"


def cannot_save(server: dict[str, str]) -> bool:
    """From Redis's INFO."""
    return server.get("aof_last_write_status") == "err"
