"""Whole jobs on a bucket that stumbles, is slow, or limits writes."""

from outlast.storage import open_store
from outlast.storage.run.heartbeat import read_heartbeat
from rig.jobs import fault, listed
from rig.relay import Answer, OneWriteASecond, Slow


def test_a_job_starts_in_an_outage_and_recovers_with_a_rotated_key(node, minio, relay, undisturbed):
    text, old = minio.new_key()
    (key_file := node.folder / "credentials").write_text(text)
    env = {
        "AWS_ENDPOINT_URL": relay.endpoint,
        "AWS_SHARED_CREDENTIALS_FILE": str(key_file),
        "AWS_ACCESS_KEY_ID": "",
        "AWS_SECRET_ACCESS_KEY": "",
    }
    outage = relay.inject("", Answer(500, "InternalError"), times=5)
    job = node.run(ranks=1, url=minio.new_url(), env=env, faults=[fault("gate", 15), fault("kill", 16)])
    job.wait_for_gate()
    job.wait_for_event("checkpoint", step=10)
    assert outage.fired == 5 and "InternalError" in job.events("warning")[0]["message"]

    # The key is revoked before the new one arrives, and the rank dies in between.
    relay.revoked[old] = Answer(403, "InvalidAccessKeyId")
    job.open_gate(15)
    job.wait_for(lambda: "InvalidAccessKeyId" in job.events("warning")[-1]["message"], "the restore to wait")
    key_file.write_text(new_text := minio.new_key()[0])
    assert job.finish().weights == undisturbed().weights and job.faults == ["crash"]
    secrets = [line.partition("=")[2] for each in (text, new_text) for line in each.splitlines()[2:]]
    assert not [secret for secret in secrets if secret in job.stderr]


def test_a_slow_restore_is_no_hang_and_a_limit_on_writes_loses_nothing(node, minio, relay):
    options = {"ranks": 1, "url": minio.new_url(), "ballast": 100_000}
    node.run(steps=2, **options).finish()
    # The largest file alone takes longer than the timeout.
    size = max(open_store(options["url"]).sizes("checkpoints").values())
    limit, slow = OneWriteASecond(), relay.inject("GET .*safetensors", Slow(bytes_per_s=size / 4.5))
    relay.on_request = lambda *request: slow(*request) or limit(*request)

    job = node.run("--save-timeout=3s", steps=4, env={"AWS_ENDPOINT_URL": relay.endpoint}, **options).finish()
    assert slow.fired and not job.faults and job.said("step")[0]["number"] == 3
    assert limit.refused and not job.events("storage_failed")
    assert listed("events", job.url)[-1]["kind"] == "finished"
    assert read_heartbeat(open_store(job.url), 2).progress.step == 4
