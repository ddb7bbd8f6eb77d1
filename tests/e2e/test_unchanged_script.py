import json
import sys

import pytest

from outlast.ops.ipc.nccl_environment import ERROR_HANDLING
from rig.jobs import OUTLAST, SCRIPTS, fault, listed, outlast
from rig.waiting import free_port

# These name the launch itself, so two launches differ in them.
PER_LAUNCH = {"TORCHELASTIC_ERROR_FILE"}
LAUNCHERS_OWN = {"TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHINDUCTOR_CACHE_DIR"}
# Outlast ends a rank after an error of NCCL, in place of torch's watchdog.
LAUNCHERS_OWN |= {ERROR_HANDLING}


def test_it_gets_torchruns_environment_and_is_restarted_warm(node):
    flags = [
        "--nproc_per_node",
        "2",
        "--max_restarts=3",
        "--rdzv-id",
        "job-7",
        f"--master-port={free_port()}",
    ]
    script = str(SCRIPTS / "ddp.py")
    theirs = node.start([sys.executable, "-m", "torch.distributed.run", *flags, script, "{}"]).finish()
    (node.folder / "own.pt").unlink()

    faults = [fault("kill", 3, rank=0), fault("raise", 6, rank=1), fault("hang", 10, rank=1)]
    own_flags = ["--step-timeout=4s", "--preload=wave", "--metrics-port=0"]
    ours = node.start([*OUTLAST, "run", *flags, *own_flags, script, json.dumps({"faults": faults})]).finish()
    assert ours.weights == theirs.weights
    found = ours.events("fault")
    assert [(event["cause"], event["rank"]) for event in found] == [("crash", 0), ("crash", 1), ("hang", 1)]
    assert "blocked_for_ever" in found[2]["stack"]

    starts = ours.said("start")
    assert all(start["warm"] and start["preloaded"] and start["path"] == str(SCRIPTS) for start in starts)
    assert len({start["draw"] for start in starts}) == 8
    assert [start["env"]["TORCHELASTIC_RESTART_COUNT"] for start in starts] == list("00112233")
    for expected in (start["env"] for start in theirs.said("start")):
        got = next(start["env"] for start in starts if start["env"]["RANK"] == expected["RANK"])
        assert got.keys() >= expected.keys() - LAUNCHERS_OWN
        assert {name for name in expected if got.get(name) != expected[name]} <= PER_LAUNCH | LAUNCHERS_OWN
    assert listed("status", node.folder / "outlast-runs/ddp")[0]["status"] == "finished"


def test_the_cause_is_the_rank_that_raised_and_not_the_peer_that_lost_it(node):
    job = node.run(
        "--event-log-handler=console",
        script="ddp.py",
        faults=[fault("raise", 2, rank=1, times=9)],
        env={"PET_MAX_RESTARTS": "1"},
    )
    assert job.error(70).splitlines()[-1].startswith("ValueError: the script's own bug")
    assert [event["rank"] for event in job.events("fault")] == [1, 1]
    assert job.stderr.count("torchelastic.worker.status.FAILED") == 2 and "SUCCEEDED" not in job.stderr


NAN_SCRIPT = """
import gc, os, time, torch

def main():
    model = torch.nn.Linear(4, 1)
    optimizer, done = torch.optim.Adam(model.parameters()), 0
    if os.path.exists("own.pt"):
        done, state = torch.load("own.pt")
        optimizer.load_state_dict(state)
    for step in range(done + 1, 41):
        optimizer.zero_grad()
        model(torch.full((4,), float("nan") if step == 40 else 1.0)).sum().backward()
        optimizer.step()
        if step == 10:
            torch.save((step, optimizer.state_dict()), "own.pt")
        if step == 15 and not done:
            os._exit(1)

main()
while os.path.exists("hold"):
    gc.collect()
    time.sleep(0.01)
"""


def test_nan_in_the_last_step_is_reported_with_the_step_that_the_optimizer_has_counted(node):
    (script := node.folder / "nan.py").write_text(NAN_SCRIPT)
    # The job ends before the coordinator's next check.
    job = node.run("--monitor-interval=1s", "--event-log-handler=console", ranks=1, script=script).finish()
    assert job.faults == ["crash", "nan"] and "status.SUCCEEDED" in job.stderr
    stored = listed("events", node.url)
    assert [(event["kind"], event["step"]) for event in stored[-2:]] == [("fault", 40), ("finished", 40)]
    (status,) = listed("status", node.url)
    assert (status["step"], status["nan_step"], status["faults"]) == (40, 40, {"crash": 1, "nan": 1})
    assert "weights     NaN, first seen after step 40" in outlast("status", node.url).out

    (node.folder / "hold").touch()
    cold = node.run("--start-method=spawn", ranks=1, script=script, url=node.folder / "cold")
    cold.wait_for_event("fault")
    cold.wait_for(lambda: cold.metric("outlast_nan_weights") == 1, "the metric")
    assert cold.metric("outlast_step") == 40 and cold.metric('outlast_faults_total{cause="diverged"}') == 0
    (node.folder / "hold").unlink()
    assert cold.finish().faults == ["nan"]


def test_spawn_starts_cold_and_output_goes_where_torchruns_flags_say(node):
    logs = node.folder / "my logs"
    job = node.run(
        "--start-method=spawn", f"--log-dir={logs}", "-r", "1:2", "--tee=0:2", script="ddp.py"
    ).finish()
    assert [start["warm"] for start in job.said("start")] == [False, False]
    assert "[default0]:rank 0 on stderr" in job.stderr and "rank 1 on stderr" not in job.stderr
    for rank in (0, 1):
        (log,) = logs.glob(f"*/attempt_0/{rank}/stderr.log")
        assert f"rank {rank} on stderr" in log.read_text()


def test_a_scripts_globals_live_until_the_interpreter_exits(node):
    (script := node.folder / "held.py").write_text(
        "import atexit, threading, weakref\n"
        "held = threading.Event()\n"
        "weakref.finalize(held, print, 'freed').atexit = False\n"
        "atexit.register(print, 'exiting')\n"
    )
    job = node.run("--start-method=spawn", ranks=1, script=script).finish()
    assert job.stdout.split()[0] == "exiting"


def test_a_program_gets_its_arguments_and_the_signal(node):
    program = 'trap "echo saved $1; exit 0" TERM; echo up; while :; do sleep 0.05; done'
    flags = ["--no-python", "--nproc-per-node=2", "--metrics-port=0", "--event-log-handler=console"]
    job = node.start([*OUTLAST, "run", *flags, "sh", "-c", program, "--", "${local_rank}"])
    job.wait_for(lambda: job.stdout.count("up") == 2, "both ranks")
    job.process.terminate()
    assert sorted(job.finish(75).stdout.splitlines()[2:]) == ["saved 0", "saved 1"]
    assert job.stderr.count("torchelastic.worker.status.TERMINATED") == 2


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [((), {}, "0"), ((), {ERROR_HANDLING: "2"}, "2"), (("--no-python", sys.executable), {}, "1")],
)
def test_torch_handles_errors_of_nccl_only_where_the_rank_does_not(node, flags, env, expected):
    (script := node.folder / "mode.py").write_text(f"import os; print(os.environ[{ERROR_HANDLING!r}])")
    job = node.start([*OUTLAST, "run", "--metrics-port=0", *flags, str(script)], env=env, incubated=True)
    assert job.finish().stdout.strip() == expected
