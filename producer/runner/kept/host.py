"""Kept jobs in a runner. Any runner can run any, since their parts all pass through Redis."""

from blockq.producer.kept.job_store import JobStore
from blockq.producer.kept.upkeep import settle_broken_off
from blockq.producer.runner.kept.courier import Courier
from blockq.producer.runner.loops import Loops
from blockq.producer.runner.pool import Hosted
from blockq.producer.sdk.core import Core
from blockq.settings.runner import JobsSettings
from blockq.store.kept.parts import publish_quota
from blockq.store.leases import Offer

_TEND_SECONDS = 1.0


class KeptHost:
    def __init__(self, core: Core, name: str, settings: JobsSettings) -> None:
        self._core, self._name = core, name
        self._store = JobStore(settings.job_store) if settings.job_store else None
        self._quota = int(settings.job_quota_mb * 2**20)

    def start(self, loops: Loops) -> None:
        loops.start(self._tend, _TEND_SECONDS)
        if self._store:
            Courier(self._core.link, self._store, loops).start()

    def open(self, offer: Offer) -> Hosted:
        from blockq.producer.runner.kept.run import KeptRun  # with all the code for tables

        return KeptRun(self._core, offer.id, self._name, has_store=self._store is not None).slices

    def _tend(self) -> None:
        settle_broken_off(self._core.link)
        publish_quota(self._core.link, self._quota)  # again and again, since Redis may lose it
