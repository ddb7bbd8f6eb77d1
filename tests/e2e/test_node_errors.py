"""`--node-error-code` is for errors that leave the job alive. Those of the whole job keep their codes."""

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
