"""After a step has failed: smaller ones, until they fit or the request to blame runs alone."""

import logging
from contextlib import suppress

from blockq.worker.engine.local.base import is_out_of_memory
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.model.cuda.faults import check_gpu
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.step import Step

logger = logging.getLogger(__name__)

_STEPS_TO_RECOVER = 64  # that succeed before a shrunk step doubles again


class StepSize:
    def __init__(self, runner: Runner) -> None:
        self.tokens, self.slots = runner.step_tokens, runner.max_sequences
        self._runner = runner
        self._good_steps = 0

    def shrink(self, step: Step[TaskSequence], error: Exception) -> bool:
        """False if no smaller step would help, so that its one sequence is to blame."""
        check_gpu()
        self._good_steps = 0
        if is_out_of_memory(error) and step.tokens > 1:
            self.tokens = step.tokens // 2
            logger.warning("out of memory; steps shrink to %d tokens", self.tokens)
        elif len(step.chunks) > 1:
            self.slots = len(step.chunks) // 2
            logger.warning("a step failed with %s; trying smaller ones", type(error).__name__)
        else:
            self.slots = self._runner.max_sequences
            return False
        return True

    def regrow(self) -> None:
        """After each step that succeeds."""
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_RECOVER == 0:
            self.tokens = min(2 * self.tokens, self._runner.step_tokens)
            self.slots = min(2 * self.slots, self._runner.max_sequences)


def check_device(runner: Runner, pool: PagePool, error: Exception) -> None:
    """Raises `error` if it is broken. That must end the worker, not fail every request."""
    pages = [pool.allocate()]
    try:
        while True:  # an interrupted step says nothing of the device
            runner.interrupt.value = False
            with suppress(InterruptedError):
                runner.forward([Chunk([0], 0, pages, 1)]).cpu()
                return
    except Exception:
        raise error from None
    finally:
        pool.release(pages)
