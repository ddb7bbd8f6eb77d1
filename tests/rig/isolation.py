import os

import psutil

_CLOSED_PORT = "127.0.0.1:9"
_CLEARED = (
    *("AWS_", "AZURE_", "CLOUDSDK_", "GCE_", "GCSFS_", "GOOGLE_", "IDENTITY_", "MSI_"),
    *("OUTLAST_", "PET_", "FSSPEC_", "WANDB_"),
)


def is_offline():
    return {name for name, link in psutil.net_if_stats().items() if link.isup} == {"lo"}


def isolate():
    """Call it before any client is imported, so that none can reach a cloud or read your own settings."""
    for name in [name for name in os.environ if name.startswith(_CLEARED)]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://{_CLOSED_PORT}",
        AWS_ACCESS_KEY_ID="test-access-key",
        AWS_SECRET_ACCESS_KEY="test-secret-key",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_GCE_CHECK="true",
        # Older versions of google-auth ignore NO_GCE_CHECK.
        GCE_METADATA_HOST=_CLOSED_PORT,
        GCE_METADATA_ROOT=_CLOSED_PORT,
        GCE_METADATA_IP=_CLOSED_PORT,
        CLOUDSDK_CONFIG=os.devnull,
        STORAGE_EMULATOR_HOST=f"http://{_CLOSED_PORT}",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint=http://{_CLOSED_PORT}/nobody",
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
        OMP_NUM_THREADS="1",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
