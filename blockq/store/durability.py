"""Whether a Redis server is set up to keep what it is given."""

from redis import ResponseError

from blockq.protocol.errors import SetupError
from blockq.store.link import Link


def server_info(link: Link) -> dict[str, str]:
    """Empty for a user who may not run INFO."""
    try:
        # On a Cluster, only a command with a key finds the node that holds the queue.
        _, info = link.pipeline([("EXISTS", link.keys["meta"]), ("INFO",)])
    except (SetupError, ResponseError):
        return {}
    lines = info.decode(errors="replace").split("\r\n")
    return dict(line.split(":", 1) for line in lines if ":" in line)


def risks(info: dict[str, str]) -> list[str]:
    found = []
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        found.append(f"Redis evicts keys ({policy}) and can lose requests: use noeviction")
    if info.get("aof_enabled") == "0":
        found.append("Redis does not persist every write, so a restart loses work: set appendonly")
    return found
