"""Settings of the job runner."""

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, setting


class JobsSettings(Settings):
    job_store: str | None = setting(
        None,
        "folder or fsspec URL, shared by all runners, that holds the rows and results of kept jobs",
        secret=True,
    )
    job_quota_mb: float = setting(
        102_400.0, "size limit in MiB of one tenant's kept jobs, results included", minimum=0.001
    )
    webhook_hosts: str | None = setting(
        None, "`HOST` or `HOST:PORT`, with commas between, that webhooks may go to; none by default"
    )
    webhook_secret: str | None = setting(
        None, "key that signs webhooks; `--webhook-hosts` needs it", secret=True
    )
    max_webhooks_mb: float = setting(
        256.0, "size limit in MiB of one tenant's webhooks that have yet to arrive", minimum=0.001
    )
    rq_redis: str | None = setting(
        None,
        "URL of a Redis for RQ's view of batches and failed webhooks, which a Cluster cannot hold",
        secret=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.webhook_hosts and not self.webhook_secret:
            raise SetupError("--webhook-hosts needs --webhook-secret, the key that signs webhooks")
