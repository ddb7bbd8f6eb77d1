from types import SimpleNamespace

import pytest

from outlast.trainer.integrations.settings import identity_of


@pytest.fixture
def start(monkeypatch):
    def start(ranks, stored, phase=0, **settings):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        warnings = []
        link = SimpleNamespace(fixed_settings=lambda: stored, warn=warnings.append)
        return identity_of(settings, link, phase), len(warnings)

    return start


def test_a_later_phase_is_compared_on_the_ranks_that_it_began_with(start):
    first, _ = start(2, [], lr=0.02)
    second, _ = start(1, [first], phase=1, lr=0.01)
    assert start(2, [first, second], phase=1, lr=0.02) == (second, 1)
    assert start(1, [first, second], phase=1, lr=0.01) == (second, 0)
    assert start(1, [first, second], phase=1, lr=0.02)[0] != second


@pytest.mark.parametrize(
    ("then", "now"), [({}, {"lr": 1}), ({"lr": 1}, {}), ({"lr": 1}, {"lr": 1, "new": 2})]
)
def test_a_setting_on_one_side_only_is_no_change(start, then, now):
    recorded, _ = start(1, [], **then)
    assert start(1, [recorded], **now) == (recorded, 0)


def test_a_run_that_recorded_no_settings_resumes(start):
    assert start(1, [{}], lr=1) == ({}, 0)
