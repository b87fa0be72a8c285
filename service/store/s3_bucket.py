"""Writes to an S3 bucket over links of any speed, and aborts the multipart uploads that a killed process left."""

import logging
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, BinaryIO

from crowncount.errors import BadInput, Unavailable
from crowncount.service.settings import Settings
from crowncount.survey.remote import open_s3_url

log = logging.getLogger("crowncount.store")
# obstore's read timeout keeps running while a request's body is being sent. These values allow 0.3 Mbit/s.
_MAX_SMALL_BYTES = 1 << 20
_PART_BYTES, _CONCURRENT_PARTS, _LARGE_WRITE_TIMEOUT_S = 8 << 20, 4, 900
_MAX_PART_COUNT = 9000  # S3 allows 10,000


class S3Bucket:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        self.client, _ = open_s3_url(f"s3://{name}", settings)
        self.slow_client, _ = open_s3_url(f"s3://{name}", settings, _LARGE_WRITE_TIMEOUT_S)

    def put_object(self, key: str, file: BinaryIO, media_type: str = "application/octet-stream") -> int:
        """Upload the whole of `file`, and return its size."""
        size = file.seek(0, 2)
        file.seek(0)
        (self.client if size <= _MAX_SMALL_BYTES else self.slow_client).put(
            key,
            file,
            attributes={"Content-Type": media_type},
            chunk_size=max(size // _MAX_PART_COUNT, _PART_BYTES),
            max_concurrency=_CONCURRENT_PARTS,
        )
        return size

    def check_writable(self, key: str) -> None:
        """Raise BadInput if `key` cannot be written. Starting a multipart upload tests that, and creates no object."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            self._multipart_client.create_multipart_upload(Bucket=self.name, Key=key)
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] < 500:
                raise BadInput(
                    f"s3://{self.name}/{key} cannot be written: {error.response['Error']['Code']}."
                ) from None
            raise Unavailable(f"The bucket {self.name} cannot be reached: {error}", 5) from error
        self.abort_multipart_uploads(key)

    def abort_multipart_uploads(self, prefix: str, min_age: timedelta | None = None) -> None:
        """Abort the incomplete uploads under `prefix`, whose parts are hidden but billed. Errors are only logged."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            client = self._multipart_client
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=self.name, Prefix=prefix):
                for upload in page.get("Uploads", ()):
                    if min_age is None or datetime.now(UTC) - upload.get("Initiated", datetime.now(UTC)) >= min_age:
                        client.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])
        except (BotoCoreError, ClientError) as error:
            log.warning("Incomplete uploads under s3://%s/%s could not be aborted: %s", self.name, prefix, error)

    @cached_property
    def _multipart_client(self) -> Any:
        """obstore cannot list or abort multipart uploads. botocore is slow to import, so only workers load it."""
        import botocore.config
        import botocore.session

        settings = self._settings
        return botocore.session.Session().create_client(
            "s3",
            endpoint_url=settings.s3_endpoint,
            region_name=settings.s3_region,
            aws_access_key_id=settings.s3_access_key_id,
            aws_secret_access_key=settings.s3_secret_access_key and settings.s3_secret_access_key.get_secret_value(),
            config=botocore.config.Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard"}),
        )
