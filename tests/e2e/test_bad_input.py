import os
import socket
import subprocess
import sys

import pytest

from rig.jobs import OUTLAST, SCRIPTS, fault, listed, outlast
from rig.servers import with_small_mount

TRAIN = str(SCRIPTS / "train.py")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["nowhere.py"], "the script nowhere.py does not exist"),
        (["python", TRAIN], "Leave `python` out"),
        (["-m", "no_such.module"], "no module named no_such.module"),
        ([], "no script was given"),
        (["--run-url=ftp://host/run", TRAIN], "the scheme 'ftp' is not supported"),
        (["--run-url=s3:/bucket/run", TRAIN], "must be followed by ://"),
        (["--run-url=s3://", TRAIN], "not a bucket name"),
        (["--run-url=", TRAIN], "the run URL is empty"),
        (["--run-url=s3://key:pass/word@bucket/run", TRAIN], "must not hold credentials"),
        ([f"--run-url={TRAIN}/run", TRAIN], "Part of that path is a file"),
        (["--step-timeout", "soon", TRAIN], "--step-timeout: 'soon' is not a duration"),
        (["--memory-limit=8Q", TRAIN], "--memory-limit: '8Q' is not a size"),
        (["--memory-limit=8", TRAIN], "'8' is 8 B"),
        (["--preemption-notice=ibm", TRAIN], "use aws or gcp or azure"),
        (["--preemption-endpoint=https://me:password@127.0.0.1", TRAIN], "write it as http://HOST"),
        (["-m", "train.py"], "Leave -m out"),
        (["--nproc-per-node=0", TRAIN], "--nproc-per-node: '0'"),
        (["--nnodes=4:2", TRAIN], "--nnodes: '4:2' has its larger number first"),
        (["--nnodes=2", "--node-rank=2", TRAIN], "--node-rank 2 must be less than --nnodes"),
        (["--nnodes=2", "--standalone", TRAIN], "--standalone is for one node"),
        (["--nnodes=2", "--local-addr=192.0.2.1", TRAIN], "192.0.2.1 is not an address of this machine"),
        (["--nnodes=2", "--rdzv-endpoint=localhost:0", TRAIN], "the coordinator's port is 0"),
        (["--nnodes=2", "--master-addr=localhost", "--secret-file=/dev/null", TRAIN], "16 to 4096 bytes"),
        (
            ["--nnodes=2", "--master-addr=localhost", "--secret-file=absent", TRAIN],
            "cannot read --secret-file",
        ),
        (["--rdzv-conf=join_timeout", TRAIN], "--rdzv-conf: write it as KEY=VALUE"),
        (["--nproc-per-node=3", "--world-size-divides=8", TRAIN], "--world-size-divides 8 cannot be met"),
        (["--heartbeat-timeout=10ms", TRAIN], "--heartbeat-timeout: '10ms' is too short"),
        (["--numa_binding=node", TRAIN], "--numa-binding: this flag of torchrun is not supported"),
        (["--rdzv-backend=etcd", TRAIN], "--rdzv-backend: 'etcd' is not supported"),
        (["--no-such-flag=1", TRAIN], "--no-such-flag"),
    ],
)
def test_a_wrong_command_gives_one_error_and_writes_nothing(node, arguments, expected):
    job = node.start([*OUTLAST, "run", "--metrics-port=0", *arguments])
    assert expected in job.error(2)
    assert "Traceback" not in job.stderr and "word" not in job.stderr
    assert not (node.folder / "outlast-runs").exists()


def test_a_bad_variable_is_named(node):
    job = node.run(env={"OUTLAST_KEEP_LAST": "none"})
    assert "OUTLAST_KEEP_LAST (--keep-last): 'none'" in job.error(2)


@pytest.mark.parametrize("rank", [1, None], ids=["one that never returns", "one that all ranks join"])
def test_a_collective_in_a_plain_models_loss_is_refused(node, rank):
    job = node.run(ranks=3, faults=[fault("collective", 2, rank=rank)])
    assert "Wrap the model in DistributedDataParallel" in job.error(2)
    assert job.said("injected") and not job.faults


def test_every_flag_of_torchrun_is_taken_or_refused_by_name():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions[1:]:
        for name in action.option_strings:
            result = outlast("run", name, *([] if action.nargs == 0 else ["1"]), "nowhere.py")
            assert result.code == 2
            assert "nowhere.py" in result.err or f"{name.replace('_', '-')}: " in result.err
            assert "unrecognized" not in result.err


@pytest.mark.parametrize("flag", ["--metrics-port", "--master-port"])
def test_a_taken_port(node, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = node.run(f"{flag}={port}").error(2)
    assert f"127.0.0.1:{port}: the port is taken" in error and flag in error
    assert not node.url.exists()


def test_denied_access_names_no_secret(node, minio):
    job = node.run(url=minio.new_url(), env={"AWS_SECRET_ACCESS_KEY": "the-wrong-secret"})
    assert "access denied" in job.error(2)
    assert "the-wrong-secret" not in job.stderr


def test_a_missing_bucket_is_not_made(node, minio):
    assert "the bucket absent does not exist" in node.run(url="s3://absent/run").error(2)
    assert not minio.fs.exists("absent")
    assert outlast("verify", "s3://absent/run").code == 2


def test_a_store_that_does_not_answer(node):
    assert "AWS_ENDPOINT_URL" in node.run(url="s3://runs/run").error(2)


def test_a_disk_too_small_for_the_first_checkpoint(node):
    (disk := node.folder / "disk").mkdir()
    job = node.run(url=disk / "run", prefix=with_small_mount(disk, "1m"), ballast=500_000)
    assert "no space left" in job.error(2)
    assert not job.said("step")


def test_a_snapshot_needs_no_room_in_dev_shm(node):
    job = node.run(prefix=with_small_mount("/dev/shm", "1m"), ballast=500_000).finish()
    assert not job.faults and listed("checkpoints", job.url)[-1]["bytes"] > 1024**2


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def (", "SyntaxError"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "refused its arguments"),
    ],
)
def test_a_mistake_that_no_restart_can_fix_is_not_retried(node, source, expected):
    (script := node.folder / "wrong.py").write_text(source)
    job = node.run("--start-method=spawn", script=script)
    assert expected in job.error(2)
    assert not job.faults


def test_a_module_that_cannot_be_preloaded(node):
    assert "cannot preload not_installed" in node.run("--preload=not_installed").error(2)


@pytest.mark.parametrize("verb", ["status", "events", "checkpoints", "verify"])
def test_reading_where_there_is_no_run(tmp_path, verb):
    result = outlast(verb, tmp_path / "nothing")
    assert result.code == 2 and "there is no run at" in result.err
    assert not os.listdir(tmp_path)


def test_status_imports_no_torch(undisturbed):
    code = "import sys; from outlast.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "status", undisturbed().url], check=True)
