"""Jobs that no driver runs."""

from blockq.store.jobs.record import Heading, Progress
from blockq.store.jobs.records import Jobs, new_id


def heading(name="reviews", kind="kept", tenant="ann", **more):
    return Heading(id=new_id(), kind=kind, tenant=tenant, name=name, **more)


def added(link, name="reviews", kind="kept", tenant="ann", outcome=None, **progress):
    new, counts = heading(name, kind, tenant), Progress(**{"rows": 10, **progress})
    Jobs(link).add(new, counts)
    if outcome:
        Jobs(link).report(new, counts, outcome=outcome)
    return new


def age(link, job, seconds):
    """As if its last report had been so much earlier."""
    link.call("HINCRBY", link.keys["jobs:records"], f"{job.id}:seen", -1000 * seconds)
    for name in ("jobs:open", "jobs:expiries"):
        link.call("ZADD", link.keys[name], "XX", "INCR", -1000 * seconds, job.id)
