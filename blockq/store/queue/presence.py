"""TEMPORARY"""

from blockq.store.queue.roster import live_runners, runner_has_left, runner_is_here

__all__ = ["live_runners", "runner_has_left", "runner_is_here"]
