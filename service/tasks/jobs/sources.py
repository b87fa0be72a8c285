"""Resolves the URLs in a job's request. Each is checked against the user's grants before it is contacted."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from crowncount.errors import BadInput
from crowncount.service.accounts.grants import check_read_grant, check_write_grant
from crowncount.service.queries import JobQuery
from crowncount.service.store.state import Store
from crowncount.service.tasks.jobs.spec import JobImage
from crowncount.service.telemetry.audit import Actor
from crowncount.survey.remote import RemoteFile, get_display_path, open_s3_url

_MAX_CONCURRENT_REQUESTS = 8


def connect_source(store: Store, actor: Actor, parameter: str, url: str) -> RemoteFile:
    check_read_grant(store, actor, url, parameter)
    return RemoteFile.connect(url, store.settings)


def describe_source(store: Store, actor: Actor, parameter: str, url: str) -> JobImage:
    """Return the file's current size and ETag. The job fails if the ETag changes afterwards."""
    file = connect_source(store, actor, parameter, url)
    return JobImage(name=str(get_display_path(url)), bytes=file.size, digest=file.etag, source=url)


def describe_images(store: Store, actor: Actor, query: JobQuery) -> list[JobImage]:
    """Describe the images that `source` or `object` names."""
    if query.object and not store.settings.s3_bucket:
        raise BadInput("`object` needs a bucket, and the service has none (CROWNCOUNT_S3_BUCKET).", parameter="object")
    urls = query.source or [f"s3://{store.settings.s3_bucket}/{key}" for key in query.object or ()]
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        images = list(pool.map(partial(describe_source, store, actor, "source" if query.source else "object"), urls))
    for image, key in zip(images, query.object or (), strict=False):
        image.name = key
    return images


def resolve_output(store: Store, actor: Actor, url: str) -> str:
    """Return the prefix `url` with a final slash, after checking that the user may write under it."""
    if not url.startswith("s3://"):
        raise BadInput("`output` must have the form s3://BUCKET/PREFIX/.", parameter="output")
    prefix = url.rstrip("/") + "/"
    open_s3_url(prefix, store.settings)  # validates the bucket's name
    check_write_grant(store, actor, prefix)
    return prefix
