"""Completes the record of what was run, from the results that a run delivers."""

import msgspec

from blockq.producer.job.provenance import ModelUsed, Provenance
from blockq.producer.job.table.backend import RunBackend
from blockq.producer.job.table.journal import Journal
from blockq.producer.tables.prompts.rows import Finished


class Recorder:
    """A run that finishes an interrupted one keeps its start. One that only writes the answers
    of a finished one again keeps all its times."""

    def __init__(self, provenance: Provenance, journal: Journal, backend: RunBackend) -> None:
        self._provenance, self._journal, self._backend = provenance, journal, backend
        self._finished: Provenance | None = None
        stored = journal.noted("provenance")
        if stored and (earlier := Provenance.read(stored)).asks_the_same(provenance):
            if earlier.finished_at:
                self._finished = earlier
            else:
                provenance.started_at = earlier.started_at
        journal.note(provenance=provenance.to_json())

    def add(self, finished: Finished) -> None:
        known = len(self._provenance.models)
        answers = (answer for line in finished for answer in line.answers)
        results = (answer.result for answer in answers if answer and not answer.repeated)
        self._provenance.count(results, self._backend.catalog())
        if len(self._provenance.models) > known:
            self._complete_models()

    def finish(self) -> None:
        provenance, earlier = self._provenance, self._finished
        self._complete_models()
        provenance.finish()
        if earlier and not self._journal.has_new_results:
            provenance.started_at, provenance.finished_at = earlier.started_at, earlier.finished_at
            provenance.blockq = earlier.blockq
        self._journal.note(provenance=provenance.to_json())

    def _complete_models(self) -> None:
        """Only a worker knows the precision, and a run with nothing left to do starts none."""
        models, journal = self._provenance.models, self._journal
        for at, model in enumerate(models):
            key = f"model {model.identity}{self._backend.precision}"
            served = ModelUsed.served(self._backend.catalog(), model.identity)
            if served and journal.has_new_results:
                models[at] = served
                journal.note(**{key: msgspec.json.encode(served)})
            elif stored := journal.noted(key):
                models[at] = msgspec.json.decode(stored, type=ModelUsed)
