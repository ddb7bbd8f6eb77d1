import json

from rig.jobs import OUTLAST, outlast
from rig.servers import with_small_mount


def findings(text):
    return {each["check"]: each for each in map(json.loads, text.splitlines())}


def test_a_sound_bucket_passes_and_is_left_as_it_was(minio):
    url = minio.new_url()
    result = outlast("doctor", url, "--json")
    found = findings(result.out)
    assert result.code == 0 and found.pop("throughput")["found"].startswith("writes ")
    assert found.pop("access")["verdict"] != "failed" and found.pop("/dev/shm")["verdict"] != "failed"
    assert "between nodes" in found.pop("NCCL")["found"]
    assert {name: each["verdict"] for name, each in found.items()} == dict.fromkeys(
        ("create-if-absent", "run", "memory", "recovery", "devices"), "ok"
    )
    assert not minio.fs.find(url)


def test_each_failure_comes_with_its_fix(minio, node, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'outlast.daemon.workers.devices' in sys.orig_argv:\n"
        "    import torch\n    torch.matmul = lambda a, b: a @ b + 1\n"
    )
    command = [*with_small_mount("/dev/shm", "64m"), *OUTLAST, "doctor", minio.new_url(), "--state-size=64Ti"]
    job = node.start(
        [*command, "--json"], env={"AWS_SECRET_ACCESS_KEY": "a-wrong-secret", "PYTHONPATH": str(tmp_path)}
    )
    assert "access, memory, devices" in job.error(2)
    found = findings(job.stdout)
    assert "AWS_SECRET_ACCESS_KEY" in found["access"]["mend"] and found["throughput"]["verdict"] == "skipped"
    assert "64.0 MiB" in found["/dev/shm"]["found"] and "--shm-size" in found["/dev/shm"]["mend"]
    assert "64.0 TiB" in found["memory"]["found"] and "--nnodes" in found["memory"]["mend"]
    assert "wrongly" in found["devices"]["found"] and "CUDA_VISIBLE_DEVICES" in found["devices"]["mend"]
    assert "a-wrong-secret" not in job.stdout + job.stderr


def test_a_store_that_lets_two_writers_win_fails_and_no_folder_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("outlast.cli.commands.doctor.check_node", lambda *_: ())
    monkeypatch.setattr(
        "outlast.storage.backends.local.LocalStore.create", lambda store, *args: store.write(*args) or True
    )
    result = outlast("doctor", tmp_path / "new/run")
    assert (
        result.code == 2 and "failed   create-if-absent" in result.out and "conditional writes" in result.out
    )
    assert not list(tmp_path.iterdir())
