"""Whether a Redis server is set up to keep what it is given."""

from redis import ResponseError

from blockq.errors import SetupError
from blockq.store.link import Link


def server_info(link: Link) -> dict[str, str]:
    """Empty for a user who may not run INFO."""
    try:
        lines = link.call("INFO").decode(errors="replace").splitlines()
    except (SetupError, ResponseError):
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


def risks(info: dict[str, str]) -> list[str]:
    found = []
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        found.append(f"Redis evicts keys ({policy}) and can lose requests: use noeviction")
    if info.get("aof_enabled") == "0":
        found.append("Redis does not persist every write, so a restart loses work: set appendonly")
    return found
