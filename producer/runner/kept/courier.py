"""Carries the parts of kept jobs between Redis and this runner's job store."""

import time

from blockq.producer.kept.job_store import JobStore, StoreTrouble
from blockq.producer.runner.loops import Loops
from blockq.store.kept import transfer
from blockq.store.kept.transfer import Answer
from blockq.store.link import Link

_THREADS = 2  # for each direction
_IDLE_SECONDS, _WISH_SECONDS = 0.1, 0.5
_FIND_SECONDS = 30.0  # between looks at a store that is well, since S3 charges for each


class Courier:
    """It has threads of its own, so a store that hangs holds up nothing else."""

    def __init__(self, link: Link, store: JobStore, loops: Loops) -> None:
        self._link, self._store, self._loops = link, store, loops
        self._find_at = 0.0

    def start(self) -> None:
        self._loops.start(self._tend, 2 * _IDLE_SECONDS)
        for _ in range(_THREADS):
            self._loops.start(self._move)
            self._loops.start(self._give)

    def _tend(self) -> None:
        store = self._store
        if time.monotonic() >= self._find_at:
            with self._loops.logging_errors():
                store.find()
                self._find_at = time.monotonic() + _FIND_SECONDS
        transfer.announce(self._link, store.ids)
        for job_id in transfer.removed_jobs(self._link, store.ids):
            store.delete(job_id)
            transfer.note_deleted(self._link, job_id)

    def _move(self) -> None:
        store, ids = self._store, self._store.ids
        # A store that is still being found gets no job that another runner could take.
        move = transfer.next_move(self._link, ids, store.name) if ids or store.trouble else None
        if move is None:
            self._loops.stop.wait(_IDLE_SECONDS)
            return
        try:
            if not ids:
                raise StoreTrouble(store.trouble or "the job store has just come back")
            store.put(*move)
        except StoreTrouble as error:
            self._find_at = 0.0
            transfer.settle_move(self._link, move, "", str(error))
            raise
        transfer.settle_move(self._link, move, ids[0])

    def _give(self) -> None:
        if not (ids := self._store.ids):
            self._loops.stop.wait(_IDLE_SECONDS)
        elif wish := transfer.next_wish(self._link, ids, _WISH_SECONDS):
            try:
                answer = Answer(self._store.get(wish.job_id, wish.name))
            except StoreTrouble as error:
                answer = Answer(trouble=str(error))
            transfer.grant(self._link, wish, answer)
