"""A framework that owns its loop gets recovery from a Session, through its callbacks alone."""

import pytest
import torch
from torch import nn

from outlast.ops.ipc.messages import Hello
from outlast.storage.run.requests import Request
from outlast.trainer import init
from outlast.trainer.api.guard_workload import GuardWorkload
from outlast.trainer.core.session import Session
from outlast.trainer.data.target import Target
from outlast.trainer.runtime.connect import link_to
from rig.jobs import listed, saved_steps
from rig.waiting import wait_until

STEPS = 12


class Framework:
    """It keeps its own step counter and loader, and knows nothing of Outlast."""

    def __init__(self, errors):
        init(seed=1)
        self.model = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.step, self.done, self._errors = 0, [], errors
        self.seek(0)

    def seek(self, cursor):
        self._loader = iter(torch.arange(float(cursor), 99).view(-1, 1))

    def fit(self, callback):
        while callback.on_step_begin():
            try:
                self.step += 1
                self.optimizer.zero_grad()
                loss = self.model(next(self._loader)).square().sum()
                loss.backward()
                self.optimizer.step()
                if error := self._errors.pop(self.step, None):
                    raise error
                self.done.append(self.step)
                callback.on_step_end(loss.detach())
            except Exception as error:
                callback.on_error(error)


class Adapter:
    def __init__(self, framework, url):
        self._framework, link, self.rewinds = framework, link_to(url), []
        parts = {"model": framework.model, "optimizer": framework.optimizer}
        self._workload = GuardWorkload(parts, None, None, (), None, link)
        self._session = Session(self._workload, link)

    def fit(self):
        target, error = Target.of(None, STEPS, None), None
        hello = Hello(identity={}, target=target.name, total_steps=STEPS, micro_size=None, save_every=4)
        try:
            self._session.open(lambda: hello, target)
            self._framework.fit(self)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._session.close(error)

    def on_step_begin(self):
        self._context = context = self._session.begin_step()
        if context and context.restored:
            self.rewinds.append(context.step)
            self._framework.step = context.step - 1
            self._framework.seek(context.work.batch.start)
        return context is not None

    def on_step_end(self, loss):
        self._workload.checked.append(("loss", loss))
        self._session.end_step(*self._workload.agree(self._session, self._context))

    def on_error(self, error):
        self._session.fail(error)


@pytest.fixture
def fit(tmp_path, make):
    def fit(url, errors):
        adapter = Adapter(framework := Framework(errors), tmp_path / url)
        adapter.fit()
        return framework, adapter

    return fit


def assert_same_bits(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def test_a_recoverable_error_rewinds_the_framework_and_changes_no_bit(fit, tmp_path):
    framework, adapter = fit("faulted", {7: MemoryError()})
    assert (framework.done, adapter.rewinds) == ([*range(1, 7), *range(5, STEPS + 1)], [1, 5])
    assert listed("status", tmp_path / "faulted")[0]["faults"] == {"oom": 1}
    assert_same_bits(framework, fit("calm", {})[0])


def test_any_other_error_is_raised_again_and_the_next_start_resumes(fit, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit("crashed", {10: ZeroDivisionError()})
    assert listed("status", tmp_path / "crashed")[0]["status"] == "failed"
    framework, adapter = fit("crashed", {})
    assert (framework.done, adapter.rewinds) == ([*range(9, STEPS + 1)], [9])
    assert_same_bits(framework, fit("calm", {})[0])


def test_a_stop_outlives_a_rollback_that_comes_in_the_same_step(make):
    trainer, done = make(), []
    for step in trainer.steps(25):
        done.append(step.number)
        if done == [*range(1, 8)]:
            wait_until(lambda: saved_steps(trainer.url) == [0, 5], "the commit")
            trainer._link._core.request(Request("id", "rollback", 5), step.number)
            trainer.stop()
    assert done == [*range(1, 8), 6, 7]
