"""A run under an az:// prefix. adlfs finds the account and its credentials in the AZURE_* variables."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from adlfs import AzureBlobFileSystem
from azure.storage.blob.aio import BlobServiceClient, ContainerClient
from fsspec.asyn import sync

from .azure_errors import AzureFailure
from .bucket import BASE_TIMEOUT_S, BucketStore, Metadata, Page, upload_timeout_s
from .clients import Clients
from .store import Buffer, Sink

T = TypeVar("T")

# Progress shows only between two requests of a download.
_DOWNLOAD_BYTES = 8 * 1024**2
# Azure's limit, which makes one request of each file.
_UPLOAD_BYTES = 5000 * 1024**2

# Or Python would print each failed look-up of credentials, which the store reports once, and redacted.
logging.getLogger("azure").addHandler(logging.NullHandler())


class AzureStore(BucketStore):
    """Calls adlfs's own client, because its methods can mark no write, and hide a missing container."""

    # Azure allows only identifiers.
    _mark_name = "outlast_write"

    def __init__(self, account: str | None, container: str, prefix: str) -> None:
        root = f"abfss://{container}@{account}.dfs.core.windows.net" if account else f"az://{container}"
        super().__init__(root, container, prefix)
        self._clients = Clients(lambda: _new_client(account))

    def _get(self, name: str, limit: int, sink: Sink) -> None:
        async def get(container: ContainerClient) -> None:
            async for chunk in (await container.download_blob(name, 0, limit)).chunks():
                sink.write(chunk)
                self.on_progress()

        self._call(get)

    def _get_metadata(self, name: str) -> Metadata:
        return self._call(lambda container: container.get_blob_client(name).get_blob_properties()).metadata

    def _put(self, name: str, data: Buffer, overwrite: bool = True, **options: Any) -> None:
        body, timeout_s = bytes(data), upload_timeout_s(len(data))

        async def put(container: ContainerClient) -> dict[str, Any]:
            blob = container.get_blob_client(name)
            return await blob.upload_blob(body, overwrite=overwrite, read_timeout=timeout_s, **options)

        self.keeps_versions = bool(self._call(put, timeout_s).get("version_id"))

    def _put_if_absent(self, name: str, data: bytes, metadata: Metadata) -> None:
        self._put(name, data, overwrite=False, metadata=metadata)

    def _list(self, prefix: str, token: str | None) -> Page:
        async def list_page(container: ContainerClient) -> Page:
            pages: Any = container.list_blobs(prefix, include=["metadata"]).by_page(token)
            blobs = [blob async for blob in await anext(pages)]
            # An account with a hierarchical namespace lists its folders too.
            files = (blob for blob in blobs if "hdi_isfolder" not in (blob.metadata or {}))
            return {blob.name: blob.size for blob in files}, pages.continuation_token

        return self._call(list_page)

    def _delete(self, name: str) -> None:
        self._call(lambda container: container.delete_blob(name))

    def _failure_of(self, error: Exception) -> AzureFailure:
        return AzureFailure(error)

    def _renew_credentials(self) -> None:
        """An identity renews its own token, and keys are in variables, which cannot change."""

    def _call(self, send: Callable[[ContainerClient], Awaitable[T]], timeout_s: float | None = None) -> T:
        fs = self._clients.get()
        result: Any = sync(
            fs.loop, send, fs.service_client.get_container_client(self._bucket), timeout=timeout_s
        )
        return result


def _new_client(account: str | None) -> AzureBlobFileSystem:
    options: Any = {"account_name": account, "use_listings_cache": False, "skip_instance_cache": True}
    # Older versions of adlfs are anonymous by default.
    try:
        fs: Any = AzureBlobFileSystem(anon=False, **options)
    except ValueError as error:
        if "connection_string or account_name" in str(error):
            raise ValueError("no storage account is named") from None
        raise ValueError(str(error).removeprefix("unable to connect to account for ")) from None
    found = fs.service_client
    # adlfs lets a connection string win, and the run would go to another account than its URL names.
    if account and found.account_name != account:
        raise ValueError(f"the connection string is for the account {found.account_name}, not {account}")
    # adlfs passes on none of these options. It closes the client at exit.
    fs.service_client = BlobServiceClient(
        found.url,
        found.credential,
        retry_total=0,
        connection_timeout=BASE_TIMEOUT_S,
        read_timeout=BASE_TIMEOUT_S,
        max_single_get_size=_DOWNLOAD_BYTES,
        max_chunk_get_size=_DOWNLOAD_BYTES,
        max_single_put_size=_UPLOAD_BYTES,
    )
    return fs
