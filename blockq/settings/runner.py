"""Settings of the job runner."""

from blockq.settings import http
from blockq.settings.declare import setting


class JobsSettings(http.JobsSettings):
    job_store: str | None = setting(
        None,
        "folder or fsspec URL, shared by all runners, that holds the rows and results of kept jobs",
        secret=True,
    )
    job_quota_mb: float = setting(
        102_400.0, "size limit in MiB of one tenant's kept jobs, results included", minimum=0.001
    )
