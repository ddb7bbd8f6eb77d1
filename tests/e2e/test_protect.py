"""Hugging Face, TRL and Lightning scripts under --protect, beside the same scripts under torchrun."""

import json
import sys

import pytest

from rig.jobs import SCRIPTS, fault, outlast, saved_steps
from rig.protected import assert_close, rows_by_step, steps_redone, stop_at_gate, torchrun, warnings_of

soak = pytest.mark.soak
HF, LIGHTNING = {"script": "hugging_face.py"}, {"script": "lightning_fit.py"}
SFT, DPO = HF | {"kind": "sft"}, HF | {"kind": "dpo"}
EVALUATES = {"eval_strategy": "epoch", "save_strategy": "epoch", "per_device_eval_batch_size": 4}
WORKERS = {"num_workers": 2}


def run(node, ranks, *flags, **options):
    return node.run("--protect", "--max-restarts=6", *flags, ranks=ranks, **options)


def cases(in_ci, others):
    table = in_ci | others
    return [pytest.param(each, id=name, marks=[soak] * (name in others)) for name, each in table.items()]


def assert_same_end(job, other):
    assert job.weights == other.finish().weights
    assert job.said("end")[0] == other.said("end")[0]


@pytest.mark.parametrize(
    "options",
    cases(
        {"TRL with LoRA": SFT, "Lightning": LIGHTNING | {"noise": True}},
        {
            "Hugging Face": HF | {"masks": True},
            "Hugging Face, workers": HF | {"masks": True, "arguments": {"dataloader_num_workers": 2}},
            "Hugging Face, stream": HF
            | {"masks": True, "stream": True, "rows": 48, "arguments": {"max_steps": 18}},
            "Hugging Face, shuffled stream": HF
            | {"stream": "shuffled", "rows": 48, "arguments": {"max_steps": 18}},
            "DPO": DPO,
            "pytorch_lightning, workers": LIGHTNING
            | {"package": "pytorch_lightning", "noise": True, "loader": WORKERS},
            "Lightning, stream": LIGHTNING | {"stream": True, "noise": True},
            "Lightning, two loaders": LIGHTNING | {"two_loaders": True},
            "Lightning, limits": LIGHTNING
            | {
                "rows": 60,
                "settings": {
                    "limit_train_batches": 12,
                    "val_check_interval": 7,
                    "max_epochs": -1,
                    "max_steps": 18,
                },
            },
        },
    ),
)
def test_faults_cost_at_most_the_step_in_flight_and_change_no_bit(node, options):
    calm = torchrun(node, **options).finish()
    faults = [
        fault("kill", 3, rank=1),
        fault("nan", 5, rank=1),
        fault("kill", 6, where="step_end"),
        fault("nan_gradient", 7),
        fault("gate", 9, rank=1),
        fault("hang", 13, rank=1),
        fault("kill", 18, rank=1, where="step_end"),
    ]
    first = run(node, 2, faults=faults, **options)
    first.wait_for_gate()
    first.wait_for(lambda: first.metric("outlast_step") == 8, "the step in the metrics")
    assert first.metric("outlast_loss") > 0
    stop_at_gate(first, 9)
    assert first.faults == ["crash", "nan", "crash", "nan", "preempted"]
    assert saved_steps(node.url) == [0, 9]
    second = run(node, 2, "--step-timeout=5s", faults=faults, **options).finish()
    assert second.faults == ["hang", "crash"]
    assert set(steps_redone(first) + steps_redone(second)) == {0}
    assert_same_end(second, calm)
    epochs = [
        {each["number"]: each for job in jobs for each in job.said("epoch")}
        for jobs in ([first, second], [calm])
    ]
    assert epochs[0] == epochs[1]
    status = json.loads(outlast("status", node.url, "--json").out)
    assert (status["step"], status["total_steps"]) in ((18, 18), (18, 0))


@soak
@pytest.mark.parametrize(
    "options",
    [HF | {"arguments": {"ddp_find_unused_parameters": False}}, LIGHTNING | {"settings": {"devices": 3}}],
)
def test_three_ranks_keep_the_bits_that_they_have_under_torchrun(node, options):
    calm = torchrun(node, ranks=3, **options).finish()
    faults = [fault("kill", step, rank=step % 3) for step in range(2, 11)]
    job = run(node, 3, "--max-restarts=20", faults=faults, **options).finish()
    assert job.faults == ["crash"] * len(faults)
    assert_same_end(job, calm)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=soak), pytest.param(4, marks=soak)])
@pytest.mark.parametrize(
    "options",
    cases(
        {"Hugging Face": HF, "Lightning": LIGHTNING},
        {
            "TRL with LoRA": SFT,
            "Hugging Face, stream": HF | {"stream": True, "rows": 48, "arguments": {"max_steps": 18}},
            "Lightning, manual": LIGHTNING | {"manual": True, "rows": 24},
            "Hugging Face, FSDP2": HF | {"fsdp": 2},
            "Lightning, FSDP2": LIGHTNING | {"strategy": "fsdp2"},
        },
    ),
)
def test_a_run_resumes_from_s3_on_other_ranks_and_halves_its_batch_if_memory_is_short(
    node, minio, options, ranks
):
    options, url = options | {"dropout": 0}, minio.new_url()
    calm = run(node, 2, url=node.folder / "calm", **options).finish()
    first = run(node, 2, "--save-every=4", url=url, faults=[fault("gate", 6)], **options)
    first.wait_for_gate()
    first.wait_for_event("checkpoint", step=4)
    first.process.kill()
    first.process.wait()
    is_short = ranks == 1 and "manual" not in options
    second = run(node, ranks, url=url, **options | ({"fits": 1, "oom_from": 9} if is_short else {})).finish()
    assert second.events("restored")[0]["step"] == 4
    assert [(event["step"], event["micro_size"]) for event in second.events("split")] == [(9, 1)] * is_short
    assert rows_by_step(first, second) == rows_by_step(calm)
    assert second.said("end")[0]["step"] == calm.said("end")[0]["step"]
    if not ("manual" in options and ranks == 3):  # Its one pass on each rank has unequal numbers of rows.
        assert_close(second, calm)


@pytest.mark.parametrize(
    "options",
    cases(
        {
            "Hugging Face": HF
            | {"arguments": EVALUATES | {"load_best_model_at_end": True, "num_train_epochs": 9}}
        },
        {"Lightning": LIGHTNING | {"saves": True, "settings": {"max_epochs": 9}}},
    ),
)
def test_evaluation_early_stopping_and_the_frameworks_own_saves_survive_faults(node, options):
    options = options | {"stops_early": True, "slow_s": 6}
    calm = torchrun(node, **options).finish()
    faults = [
        fault("kill", 6, rank=1, where="evaluation"),
        fault("kill", 12, where="save"),
        fault("kill", 13, rank=1),
        fault("gate", 18, where="evaluation"),
        fault("slow", 18, rank=1, where="save" if "saves" in options else "evaluation", times=2),
    ]
    first = stop_at_gate(run(node, 2, faults=faults, **options), 18)
    assert saved_steps(node.url)[-1] == 18
    second = run(node, 2, "--step-timeout=4s", faults=faults, **options).finish()
    assert [each["what"] for each in second.said("injected")][:1] == ["slow"]
    assert first.faults + second.faults == ["crash", "crash", "crash", "preempted"]
    assert set(steps_redone(first)) == {0}
    assert second.said("end")[0]["step"] == 18
    assert_same_end(second, calm)


@pytest.mark.parametrize(
    "options", cases({"Lightning": LIGHTNING}, {"Hugging Face": HF, "TRL with LoRA": SFT})
)
def test_a_batch_that_stays_non_finite_is_skipped_under_plain_python(node, options):
    options = options | {"settings": {"devices": 1, "strategy": "auto"}, "protect": True}
    options["faults"] = [fault("nan", 3, times=99)]
    command = [
        sys.executable,
        str(SCRIPTS / options.pop("script")),
        json.dumps(options | {"fits": 1, "oom_from": 7}),
    ]
    job = node.start(command, node.url, {"OUTLAST_RUN_URL": str(node.url)}).finish()
    assert [(event["start"], event["end"]) for event in job.events("skip")] == [(8, 12)]
    assert [event["micro_size"] for event in job.events("split")] == [1]
    assert job.said("end")[0]["step"] == 33
    assert "\nTraceback" not in job.stderr


@pytest.mark.parametrize("options", cases({"Lightning": LIGHTNING}, {"Hugging Face": HF}))
def test_another_learning_rate_is_refused_unless_a_resize_may_explain_it(node, options):
    def start(ranks, rate, *flags):
        return run(node, ranks, "--no-auto-preload", *flags, lr=rate, seed_for_each_rank=True, **options)

    first = start(1, 0.01).finish()
    assert "optimizer 0: lr: was 0.01, now 0.02" in start(1, 0.02).error(2)
    resized = start(2, 0.02).finish()
    assert resized.weights == first.weights
    assert ["lr is 0.02, not 0.01" in each for each in warnings_of(resized)] == [True]
    (warning,) = warnings_of(start(1, 0.03, "--accept-changes").finish())
    assert "keeps the checkpoint's settings" in warning and "was 0.01, now 0.03" in warning


@soak
@pytest.mark.parametrize(
    "options",
    cases(
        {},
        {
            "Hugging Face, scaler": HF | {"scaler": True},
            "Lightning, scaler": LIGHTNING | {"scaler": True},
            "Lightning, manual": LIGHTNING | {"manual": True},
            "Hugging Face, twice": HF | {"trainings": 2},
            "Lightning, averaged weights": LIGHTNING | {"averages": True, "rows": 60},
            "Lightning, twice": LIGHTNING | {"trainings": 2},
        },
    ),
)
def test_loss_scalers_manual_optimization_and_a_second_training_change_no_bit(node, options):
    calm = torchrun(node, **options).finish()
    faults = [fault("kill", 4, rank=1), fault("nan", 8), fault("kill", 11), fault("kill", 21, rank=1)]
    if "averages" in options:  # The other rank validates, with the averaged weights swapped in.
        faults[2] = fault("kill", 16, where="step_end")
    if options == HF | {"trainings": 2}:
        faults[-1] = fault("kill", 5, rank=1, where="second loss")
    job = run(node, 2, "--save-every=5", faults=faults, **options).finish()
    assert job.faults == ["crash", "nan", "crash", "crash"][: 3 if "scaler" in options else 4]
    assert_same_end(job, calm)


@soak
@pytest.mark.parametrize("options", cases({}, {"Hugging Face": HF, "Lightning": LIGHTNING}))
def test_a_new_run_takes_over_from_the_frameworks_checkpoint_and_then_ignores_it(node, options):
    is_lightning = options == LIGHTNING
    saving = (
        {"saves": True, "settings": {"max_epochs": 1}}
        if is_lightning
        else {"arguments": {"save_strategy": "steps", "save_steps": 8}}
    )
    calm = torchrun(node, **options | saving).finish()
    (path,) = node.folder.glob("**/last.ckpt" if is_lightning else "*/checkpoint-8")
    options = options | {"resume_from": str(path), "faults": [fault("kill", 12, rank=1)]}
    job = run(node, 2, **options).finish()
    assert min(rows_by_step(job)) == (7 if is_lightning else 9)
    assert steps_redone(job) == [0]
    assert job.said("end")[0]["step"] == 18
    if not is_lightning:
        assert job.weights == calm.weights


@soak
def test_a_resize_keeps_the_gradients_scale_however_the_loss_is_averaged(node):
    script = "hugging_face_losses.py"
    calm = torchrun(node, script=script).finish()
    run(node, 2, script=script, trainings=1).finish()
    resized = run(node, 3, script=script).finish()
    expected, found = ([each["distance"] for each in job.said("moved")] for job in (calm, resized))
    assert len(found) == 6
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", ["sft", pytest.param("plain", marks=soak)])
def test_an_exported_folder_loads_as_the_trained_model(node, kind):
    job = run(node, 1, kind=kind, arguments={"max_steps": 3}, **HF).finish()
    result = outlast("export", node.url, node.folder / "the model", "--format", "hf")
    assert result.code == 0, result.err
    loaded = torchrun(node, ranks=1, kind=kind, load=str(node.folder / "the model"), **HF).finish()
    assert loaded.weights == job.weights


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (LIGHTNING | {"strategy": "ddp_spawn"}, "ddp_spawn"),
        pytest.param(HF | {"fsdp": 1}, "the older FSDP", marks=soak),
        pytest.param(HF | {"arguments": {"use_cpu": False, "ddp_backend": None}}, "use_cpu=True", marks=soak),
    ],
)
def test_what_cannot_be_protected_is_refused_by_name_before_training(node, options, words):
    job = run(node, 2, **options)
    assert words in job.error(2)
    assert not job.said("pass")


@soak
@pytest.mark.parametrize(
    "options", [HF | {"fsdp": 2}, LIGHTNING | {"strategy": "fsdp2"}], ids=["Hugging Face", "Lightning"]
)
def test_fsdp2_goes_back_to_a_snapshot_in_memory_and_changes_no_bit(node, options):
    calm = run(node, 2, url=node.folder / "calm", **options)
    job = run(node, 2, faults=[fault("kill", 8, rank=1), fault("kill", 14)], **options).finish()
    assert [event["source"] for event in job.events("restored")] == ["snapshot"] * 2
    assert_same_end(job, calm)


def test_protect_warns_of_a_script_that_trains_without_a_trainer(node):
    script = node.folder / "plain.py"
    script.write_text("import torch\ntorch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()\n")
    (warning,) = warnings_of(run(node, 2, script=script).finish())
    assert "found no Hugging Face or Lightning trainer" in warning
