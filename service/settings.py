"""The service's settings. Each field is also read from a CROWNCOUNT_* environment variable."""

import re
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from crowncount.survey.options import SurveySettings

_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?", re.ASCII)


class Settings(SurveySettings):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int | None = Field(None, ge=1)  # the number of HTTP processes
    admin_key: SecretStr | None = None
    no_auth: bool = False

    max_body_bytes: int = Field(512 << 20, ge=1)
    max_buffered_bytes: int = Field(2 << 30, ge=1)  # total of the request bodies that all processes hold
    upload_timeout_s: float = Field(30, gt=0)  # for the request headers, and for each chunk of the body
    max_queue: int = Field(1024, ge=1)
    deadline_s: float = Field(10, gt=0)  # for a request to reach the engine
    engine_timeout_s: float = Field(60, gt=0)  # an engine that is unresponsive for longer is restarted
    drain_s: int = Field(1, ge=0)  # how long new connections are accepted after SIGTERM
    shutdown_s: int = Field(60, ge=1)  # how long accepted requests may run after `drain_s`

    database_url: SecretStr | None = None
    queue_url: SecretStr | None = None  # PostgreSQL, for a job queue that replicas share beside a MySQL store
    migrate_on_start: bool = True
    s3_bucket: str | None = None
    s3_prefix: str = Field("crowncount", pattern=r"[^/]")  # of the service's own files

    session_hours: float = Field(12, gt=0, le=24 * 365)
    outage_grace_s: float = Field(300, ge=5)  # how long cached keys stay valid while the database is unreachable
    history: bool = True
    history_days: float = Field(30, gt=0, le=36500)
    history_rows: int = Field(5_000_000, ge=1)
    audit_days: float = Field(365, gt=0, le=36500)

    work: Literal["all", "jobs", "training", "none"] = "all"  # the task kinds that this machine runs
    worker_timeout_s: float = Field(30, ge=2)  # a worker that is silent for longer is taken for lost
    job_concurrency: int = Field(4, ge=1, le=64)  # parts that a worker runs at once for one user
    worker_metrics_port: int | None = Field(None, ge=0, le=65535)  # where a worker serves /metrics
    max_upload_bytes: int = Field(100 * 10**9, ge=1)  # of one job or dataset, which is streamed to disk
    quota_bytes: int = Field(200 * 10**9, ge=1)  # for each user
    quota_jobs: int = Field(20, ge=1)  # running at once, for each user
    upload_expiry_hours: float = Field(24, gt=0, le=24 * 365)  # of a resumable upload, from its last chunk
    webhook_hosts: str | None = None  # comma-separated allowlist of HOST or HOST:PORT
    check_timeout_hours: float = Field(6, gt=0)  # for a dataset's check or an evaluation
    train_timeout_hours: float = Field(168, gt=0)
    adapt_minutes: float = Field(10, gt=0)  # the time limit of an adaptation's training
    train_device: str | None = Field(None, pattern=r"^(auto|cpu|cuda(:\d+)?)$")  # `serve` defaults to the CPU

    log_format: Literal["auto", "json", "text"] = "auto"
    access_log: bool = True

    @field_validator("webhook_hosts")
    @classmethod
    def _validate_webhook_hosts(cls, hosts: str | None) -> str | None:
        for entry in hosts.split(",") if hosts else ():
            if not _HOST_AND_PORT.fullmatch(entry.strip()) or urlsplit(f"//{entry.strip()}").port == 0:
                raise ValueError(f"'{entry.strip()}' is not a host, as in hooks.example.org or 10.0.0.5:8080")
        return hosts
