"""Whether a job's first rows show that it is worth a night."""

from blockq.producer.job.table.tally import Tally

TRIAL_ROWS = 100  # no others start until these have told
_FAILING = 0.9


def verdict(tally: Tally, rows: int, all_read: bool) -> str | None:
    """Why the job is to pause, or else empty. None while it is too early to tell.

    Rows that are refused as they are read come first, wherever they lie, and so count apart.
    """
    asked, done = tally.finished - tally.refused, tally.finished - tally.failed
    if rows <= TRIAL_ROWS or done > (1 - _FAILING) * max(TRIAL_ROWS, tally.finished):
        return ""
    if not all_read:
        return None
    if tally.refused >= _FAILING * rows:
        return _why(f"{tally.refused:,} of its {rows:,} rows have failed", tally)
    if asked < TRIAL_ROWS and done <= (1 - _FAILING) * TRIAL_ROWS:
        return None
    if asked - done < _FAILING * max(asked, TRIAL_ROWS):
        return ""
    return _why(f"{asked - done:,} of its first {asked:,} rows have failed", tally)


def _why(counts: str, tally: Tally) -> str:
    return f"{counts}, so it has paused itself; the first: {tally.first_failure}"
