"""What the dashboard shows besides the status. With a `tenant`, only that tenant's own work."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from blockq.monitor.samples import Change, CounterSample
from blockq.monitor.snapshot import whole_history
from blockq.monitor.status import read_status
from blockq.protocol.fields import PRIORITIES
from blockq.protocol.images import text_of
from blockq.protocol.request import Request
from blockq.store.link import Link
from blockq.store.queue import dead, view
from blockq.store.queue.models import read_catalog

CHART_SECONDS = 300

_SMOOTHING = 5  # samples; a block's results come in a bunch
_SHOWN_BLOCKS, _SHOWN_BARS = 24, 64
_SHOWN_LETTERS, _SEARCHED_LETTERS, _EXCERPT = 20, 500, 200


def dashboard_state(link: Link, tenant: str | None) -> dict[str, Any]:
    status = read_status(link, tenant)
    return {
        "status": status,
        "chart": chart_points(whole_history(link, status.time, CHART_SECONDS)),
        "blocks": _recent_blocks(link, tenant),
    }


def chart_points(samples: Sequence[CounterSample]) -> list[dict[str, float | None]]:
    points = []
    for index, sample in enumerate(samples[1:], 1):
        change = Change.between(samples[max(index - _SMOOTHING, 0)], sample)
        point: dict[str, float | None] = {
            "time": sample.time,
            "backlog": sample.backlog,
            "requests": change.rate("done"),
            "tokens": change.rate("generated_tokens"),
            "prompt_tokens": change.rate("prompt_tokens"),
        }
        for priority in PRIORITIES:
            point[priority] = change.percentile("total_ms", 0.5, [priority])
        points.append({name: value and round(value, 2) for name, value in point.items()})
    return points


def dead_letter_excerpts(link: Link, tenant: str | None) -> list[dict[str, Any]]:
    letters = islice(dead.dead_letters(link), _SEARCHED_LETTERS)
    own = (letter for letter in letters if tenant in (None, letter.request.tenant))
    return [
        {
            "id": letter.request.id,
            "tenant": letter.request.tenant,
            "accepted": letter.accepted_ms / 1000,
            "prompt": _excerpt(_prompt(letter.request)),
        }
        for letter in islice(own, _SHOWN_LETTERS)
    ]


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…"


def _prompt(request: Request) -> str:
    if request.messages:
        return text_of(request.messages[-1])
    return " / ".join(str(text[:_EXCERPT]) for text in request.inputs.values())


def _recent_blocks(link: Link, viewer: str | None) -> list[dict[str, Any]]:
    blocks = []
    partitions = read_catalog(link).partitions
    each = (view.recent(link, at, -(-_SHOWN_BLOCKS // len(partitions))) for at in partitions)
    for priority, tenant, size, lengths in chain.from_iterable(each):
        if viewer not in (None, tenant):
            continue
        stride = -(-size // _SHOWN_BARS)  # a huge block is drawn by every nth request
        blocks.append(
            {
                "priority": priority,
                "tenant": tenant,
                "requests": len(lengths),
                "slots": -(-size // stride),
                "lengths": lengths[::stride],
            }
        )
    return blocks
