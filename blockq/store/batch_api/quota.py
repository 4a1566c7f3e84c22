"""How much of Redis a tenant's files and batches may take."""

from blockq.store.batch_api.transaction import Quota
from blockq.store.durability import server_info
from blockq.store.link import Link


def quota_for(link: Link, megabytes: float) -> Quota:
    """No tenant gets more than half of a server. One that is full already says so itself."""
    info, size = server_info(link), round(megabytes * 2**20)
    used, most = (int(info.get(name, 0)) for name in ("used_memory", "maxmemory"))
    if used < most < 2 * size:
        return Quota(most // 2, "half of Redis's maxmemory, which is less than --max-stored-mb")
    return Quota(size, "--max-stored-mb")
