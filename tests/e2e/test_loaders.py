"""Guard(data=loader): each row comes once an epoch, through a kill, a rollback and a resize."""

import collections

import pytest

from rig.jobs import fault, saved_steps
from rig.protected import assert_close, rows_by_step, steps_redone, stop_at_gate, warnings_of

soak = pytest.mark.soak
WORKERS = {"num_workers": 2}
LASTING = WORKERS | {"persistent_workers": True}
LOADERS = {
    "distributed, workers": {"loader": WORKERS},
    "accelerate": {"kind": "accelerate"},
    "hub stream, workers": {"kind": "hub_stream", "loader": WORKERS},
    "distributed": {},
    "distributed, lasting workers": {"loader": LASTING},
    "stateful": {"kind": "stateful"},
    "stateful, workers": {"kind": "stateful", "loader": WORKERS},
    "accelerate, seedable": {"kind": "accelerate", "prepared": {"use_seedable_sampler": True}},
    "accelerate, stateful": {"kind": "accelerate", "prepared": {"use_stateful_dataloader": True}},
    "accelerate, workers": {"kind": "accelerate", "loader": WORKERS},
    "accelerate, stream": {"kind": "accelerate_stream"},
    "accelerate, strided": {
        "kind": "accelerate_stream",
        "shards": 1,
        "prepared": {"dispatch_batches": False},
    },
    "hub stream": {"kind": "hub_stream"},
    "hub stream, odd shards": {"kind": "hub_stream", "shards": 3},
    "hub stream, shuffled": {"kind": "hub_stream", "shuffles": True, "loader": LASTING},
}
UNKNOWN_ORDERS = {
    "own stream": {"kind": "own_stream"},
    "own stream, workers": {"kind": "own_stream", "loader": LASTING},
    "own loader": {"kind": "own_loader"},
}


def cases(table, in_ci):
    return [
        pytest.param(each, id=name, marks=[soak] * (n >= in_ci))
        for n, (name, each) in enumerate(table.items())
    ]


def run(node, ranks, *flags, **options):
    return node.run(
        "--max-restarts=9", *flags, script="loaders.py", ranks=ranks, **{"kind": "plain"} | options
    )


def assert_each_row_once_an_epoch(rows, epochs=3):
    assert len(rows) == 4 * epochs
    for first in range(1, len(rows), 4):
        assert sorted(row for step in range(first, first + 4) for row in rows[step]) == list(range(48))


@pytest.mark.parametrize("loader", cases(LOADERS, 3) + cases(UNKNOWN_ORDERS, 0))
def test_faults_change_no_row_and_no_bit_and_a_kill_costs_only_the_step_in_flight(node, loader):
    calm = run(node, 2, url=node.folder / "calm", noise=0.1, **loader)
    faults = [
        fault("nan", 2),
        fault("kill", 3, rank=1),
        fault("kill", 4),
        fault("nan", 7, rank=1),
        fault("kill", 9, rank=1),
    ]
    job = run(node, 2, noise=0.1, faults=faults, save_every=5, **loader).finish()
    assert job.faults == ["nan", "crash", "crash", "nan", "crash"]
    assert steps_redone(job) == [1, 0, 0, 1, 0]
    assert [each["step"] for each in job.said("restored")] == [1, 3, 4, 6, 9]
    assert_each_row_once_an_epoch(rows_by_step(job))
    assert rows_by_step(job) == rows_by_step(calm.finish())
    assert job.said("end")[0] == calm.said("end")[0]
    is_warned = any("way of its own" in message for message in warnings_of(calm))
    assert is_warned == (loader in UNKNOWN_ORDERS.values())


@pytest.mark.parametrize("loader", cases(LOADERS, 3))
def test_a_resize_keeps_each_steps_rows(node, loader):
    calm = run(node, 2, url=node.folder / "calm", smooth=True, **loader)
    options = loader | {
        "smooth": True,
        "faults": [fault("gate", 2), fault("gate", 5), fault("kill", 7, rank=0)],
    }
    jobs = [stop_at_gate(run(node, 2, **options), 2), stop_at_gate(run(node, 3, **options), 5)]
    jobs.append(run(node, 1, **options).finish())
    assert jobs[-1].faults == ["crash"]
    assert_each_row_once_an_epoch(rows_by_step(*jobs))
    assert rows_by_step(*jobs) == rows_by_step(calm.finish())
    assert_close(jobs[-1], calm)


def test_a_run_that_began_on_one_rank_grows_and_splits_its_micro_batches_when_memory_is_short(node):
    options = {"smooth": True, "size": 6, "accumulate": 2, "rows": 46}
    calm = run(node, 1, url=node.folder / "calm", **options)
    first = stop_at_gate(run(node, 1, faults=[fault("gate", 2)], **options), 2)
    second = run(node, 3, fits=2, oom_from=6, **options).finish()
    assert [event["micro_size"] for event in second.events("split")] == [3, 2]
    assert rows_by_step(first, second) == rows_by_step(calm.finish())
    assert_close(second, calm)


def test_resuming_loads_no_row_that_is_done(node):
    stop_at_gate(run(node, 2, epochs=1, faults=[fault("gate", 3)]), 3)
    job = run(node, 2, epochs=1).finish()
    assert {each["row"] for each in job.said("loaded")} == rows_by_step(job)[4]


def test_a_batch_that_stays_non_finite_is_skipped(node):
    job = run(node, 2, epochs=1, smooth=True, faults=[fault("nan", 2, times=2)]).finish()
    assert [(event["start"], event["end"]) for event in job.events("skip")] == [(12, 24)]
    assert saved_steps(node.url)[-1] == 3


def test_ranks_with_streams_of_unequal_length_end_each_epoch_together(node):
    job = run(node, 2, kind="own_stream", rows=25, accumulate=1, smooth=True, epochs=2).finish()
    counts = collections.Counter(row for each in job.said("pass") for row in each["rows"])
    assert counts == dict.fromkeys(range(25), 2)


def test_a_rank_that_has_changed_weights_through_data_is_not_salvaged(node):
    calm = run(node, 2, url=node.folder / "calm", averages_early=True)
    job = run(node, 2, averages_early=True, faults=[fault("kill", 4, rank=1)]).finish()
    assert [event["source"] for event in job.events("restored")] == ["checkpoint"]
    assert job.weights == calm.finish().weights


def test_a_hung_a_frozen_and_a_raising_rank_cost_only_the_step_in_flight(node):
    calm = run(node, 2, url=node.folder / "calm")
    faults = [fault("hang", 3, rank=1), fault("freeze", 6), fault("raise", 9, rank=1)]
    job = run(node, 2, "--step-timeout=4s", faults=faults).finish()
    assert job.faults == ["hang", "hang", "crash"]
    assert [event["source"] for event in job.events("restored")] == ["salvage"] * 3
    assert steps_redone(job) == [0, 0, 0]
    assert job.weights == calm.finish().weights
