import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import botocore.session
import pytest
import s3fs

from .waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
_RAISE_LOOPBACK = (
    "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
)


def lacking(message):
    if os.environ.get("REQUIRE_TEST_SERVERS"):
        pytest.fail(message)
    pytest.skip(message)


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    return found or lacking(f"{name} is not installed; .ci/install has what the tests need")


class Minio:
    def __init__(self, folder, inside=(), host="127.0.0.1"):
        """`inside` is a command prefix, for a network namespace that has the address `host`."""
        address = f"{host}:{free_port()}"
        self.endpoint = f"http://{address}"
        settings = {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        }
        (folder / "data/runs").mkdir(parents=True)  # The bucket.
        self._process = subprocess.Popen(
            [
                *inside,
                program("minio"),
                "server",
                folder / "data",
                "--address",
                address,
                "--certs-dir",
                folder / "certs",
                "--quiet",
            ],
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
        )
        self._inside, self._session = inside, botocore.session.get_session()
        self._session.set_credentials(settings["MINIO_ROOT_USER"], settings["MINIO_ROOT_PASSWORD"])
        wait_until(self._is_up, "MinIO to start", every_s=0.1)
        self.fs = s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)

    def new_url(self):
        return f"s3://runs/{uuid.uuid4().hex[:8]}/my run"

    def settings(self, endpoint):
        return {"AWS_ENDPOINT_URL": endpoint}

    def new_key(self):
        """Temporary credentials, as the text of an AWS credentials file, and their access key."""
        role = {"RoleArn": "arn:minio:iam:::role/test", "RoleSessionName": "test"}
        made = self._client("sts").assume_role(**role)["Credentials"]
        text = (
            f"[default]\naws_access_key_id={made['AccessKeyId']}\n"
            f"aws_secret_access_key={made['SecretAccessKey']}\naws_session_token={made['SessionToken']}\n"
        )
        return text, made["AccessKeyId"]

    def new_versioned_url(self):
        client, bucket = self._client("s3"), f"versioned-{uuid.uuid4().hex[:8]}"
        client.create_bucket(Bucket=bucket)
        client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        return f"s3://{bucket}/run"

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _client(self, service):
        return self._session.create_client(service, "us-east-1", endpoint_url=self.endpoint)

    def _is_up(self):
        assert self._process.poll() is None, "MinIO has exited"
        ask = "import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1])"
        command = [*self._inside, sys.executable, "-c", ask, f"{self.endpoint}/minio/health/cluster"]
        return subprocess.run(command, capture_output=True).returncode == 0


def with_small_mount(folder, size):
    """A command prefix that runs the rest with a small tmpfs on `folder`."""
    return _in_namespace(
        "--mount", shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(folder)])
    )


def as_pid_one():
    return _in_namespace("-pf", "true", "--mount-proc", "--kill-child")


def with_unresolvable_hostname():
    # The empty network namespace keeps any look-up of the name on this machine.
    rename = "import socket; socket.sethostname('nowhere.invalid')"
    return _in_namespace("-un", shlex.join([sys.executable, "-c", f"{rename}; {_RAISE_LOOPBACK}"]))


def with_only_loopback():
    return _in_namespace("-n", shlex.join([sys.executable, "-c", _RAISE_LOOPBACK]))


def _in_namespace(kinds, set_up, *flags):
    unshare = ["unshare", kinds, *flags] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        lacking(f"this test needs `unshare {kinds}`")
    return [*unshare, "sh", "-c", f'{set_up} && exec "$@"', "sh"]
