import json
import sys

from rig.jobs import OUTLAST, SCRIPTS, fault, listed
from rig.waiting import free_port

# These name the launch itself, so two launches differ in them.
PER_LAUNCH = {"TORCHELASTIC_ERROR_FILE"}
LAUNCHERS_OWN = {"TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHINDUCTOR_CACHE_DIR"}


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
        script="ddp.py", faults=[fault("raise", 2, rank=1, times=9)], env={"PET_MAX_RESTARTS": "1"}
    )
    assert job.error(70).splitlines()[-1].startswith("ValueError: the script's own bug")
    assert [event["rank"] for event in job.events("fault")] == [1, 1]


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
    flags = ["--no-python", "--nproc-per-node=2", "--metrics-port=0"]
    job = node.start([*OUTLAST, "run", *flags, "sh", "-c", program, "--", "${local_rank}"])
    job.wait_for(lambda: job.stdout.count("up") == 2, "both ranks")
    job.process.terminate()
    assert sorted(job.finish(75).stdout.splitlines()[2:]) == ["saved 0", "saved 1"]
