"""`--node-error-code` is for errors that leave the job alive. Those of the whole job keep their codes."""

import signal

import psutil
import pytest

from rig.jobs import fault

FLAGS = ["--node-error-code=69", "--heartbeat-timeout=4s", "--rdzv-conf=last_call_timeout=0"]


def test_a_node_that_cannot_join_a_living_job_has_its_own_code(cluster):
    job = cluster("1:2", *FLAGS)
    job.add()
    job.wait_for_training(1)
    wrong_key, other_flags = (
        job.add(env={"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}),
        job.add("--keep-last=9"),
    )
    assert "the credentials were refused" in wrong_key.error(69)
    assert "--keep-last" in other_flags.error(69)
    job.finish()
    assert not job.faults
    assert "train.py" in job.add(script="ddp.py").error(2), "with no job alive, every node would fail so"


@pytest.mark.soak
def test_every_node_of_a_job_that_gives_up_exits_70(cluster):
    job = cluster("2", *FLAGS, "--max-restarts=0", steps=40, faults=[fault("raise", 3, times=99)])
    for each in job.start(2):
        assert "restart" in each.error(70)


def test_a_newcomer_whose_script_cannot_start_leaves_the_others_training(cluster):
    faults = [fault("refuse_arguments", 0, rank=None, where="start", node=1, times=99)]
    job = cluster("1:2", *FLAGS, script="ddp.py", faults=faults)
    healthy = job.add()
    job.wait_for_training(1)
    assert "arguments" in job.add().error(69) and job.said("injected")
    job.wait_for_training(1)
    (job.folder / "stop").touch()
    healthy.finish()


@pytest.mark.soak
def test_a_node_whose_ranks_cannot_read_the_checkpoint_leaves_the_others_training(cluster, tmp_path):
    def write_key(secret):
        file.write_text(f"[default]\naws_access_key_id=test-access-key\naws_secret_access_key={secret}\n")

    file, job = tmp_path / "credentials", cluster("1:2", *FLAGS, "--save-timeout=20s")
    write_key("test-secret-key")
    bad = job.add(env={"AWS_ACCESS_KEY_ID": "", "AWS_SHARED_CREDENTIALS_FILE": str(file)})
    job.wait_for_training(1)
    job.add()
    job.wait_for_training(2)
    job.wait_for_checkpoint()
    write_key("a-wrong-secret")  # The agent keeps the key that it has read, and a new rank reads this one.
    ranks = [psutil.Process(each.said("step")[-1]["pid"]) for each in job.jobs]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for rank in ranks:
            rank.send_signal(number)
    assert "the credentials were refused" in bad.error(69)
    job.wait_for_training(1)
    job.finish()


def test_a_bad_device_is_the_nodes_own_error_even_if_no_job_runs(cluster):
    assert "--min-gpus is 99" in cluster("1:2", *FLAGS).add("--min-gpus=99").error(69)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flags", "codes"), [(["--nnodes=2"], [2, 2]), (["--nnodes=1:2", "--node-error-code=69"], [2, 69])]
)
def test_a_checkpoint_that_no_node_can_read_ends_the_job(cluster, node, flags, codes):
    node.run(ranks=1, steps=10).finish()
    for file in node.url.glob("checkpoints/*/*.safetensors"):
        file.unlink()
        file.symlink_to(file)
    job = cluster("2", *flags, "--rdzv-conf=last_call_timeout=60", url=node.url, steps=20)
    assert sorted(each.process.wait(timeout=200) for each in job.start(2)) == codes
    assert all("cannot read" in each.stderr for each in job.jobs)
