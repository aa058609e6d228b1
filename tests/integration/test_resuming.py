import copy
import os
import random
import signal
from functools import partial

import pytest
import torch
from torch import nn

import feint
from feint.evaluation.audit.diagnostics import Diagnostic
from feint.evaluation.audit.shard import ShardAudit
from feint.io.checkpoints import Checkpoint
from feint.jobs.sharding import ShardExecutor

JOBS = {
    "attack": partial(feint.attack, eps=0.1, steps=5),
    "audit": partial(feint.audit, eps=0.2),
    "universal": partial(feint.universal, eps=0.3, target=[3, None], steps=6),
}
parametrize_jobs = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


@pytest.fixture(autouse=True)
def checkpoint_often(monkeypatch):
    map_shards = ShardExecutor.map_shards
    monkeypatch.setattr(
        ShardExecutor,
        "map_shards",
        lambda self, indices, _, *args, **kwargs: map_shards(self, indices, 4, *args, **kwargs),
    )
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")


@pytest.fixture
def checkpoint_writes(monkeypatch):
    """Record the checkpoint writes, and interrupt the run at the third."""
    writes, write_state = [], Checkpoint.write_state

    def write_or_interrupt(*args):
        writes.append(args)
        if len(writes) == 3:
            raise KeyboardInterrupt
        write_state(*args)

    monkeypatch.setattr(Checkpoint, "write_state", write_or_interrupt)
    return writes


class ShiftedInput(nn.Module):
    """`shift` changes the outputs, but neither the weights nor the repr."""

    def __init__(self, net, shift=0):
        super().__init__()
        self.net, self.shift = net, shift

    def forward(self, images):
        return self.net(images.roll(self.shift, 3))


def get_output(result):
    return result.delta if isinstance(result, feint.UniversalResult) else result.images


@parametrize_jobs
def test_interrupted_run_resumes_to_the_same_result(job, tiny_net, digits, tmp_path, checkpoint_writes):
    with pytest.raises(KeyboardInterrupt):
        job(tiny_net, digits[:24], out=tmp_path)
    checkpoint_writes[:] = [None] * 3

    resumed = job(tiny_net, digits[:24], out=tmp_path)

    assert len(checkpoint_writes) - 3 == 4  # of 6 shards or steps, 2 were checkpointed
    assert torch.equal(get_output(resumed), get_output(job(tiny_net, digits[:24])))
    assert feint.load(tmp_path).finding() == resumed.finding()
    assert not list(tmp_path.glob("checkpoint*"))


@parametrize_jobs
@pytest.mark.usefixtures("checkpoint_writes")
def test_changed_run_does_not_resume_the_checkpoint(job, tiny_net, digits, tmp_path):
    data, other_net = digits[:12], copy.deepcopy(tiny_net)
    other_net[0].weight.data[0] *= -1
    with pytest.raises(KeyboardInterrupt):
        job(ShiftedInput(tiny_net), data, out=tmp_path)
    for net, changed_data, options in (
        (other_net, data, {}),
        (tiny_net, (data.images.flip(3), data.labels), {}),
        (tiny_net, (data.images, data.labels.roll(1)), {}),
        (tiny_net, data, {"eps": 0.25}),
    ):
        with pytest.warns(UserWarning, match="another model, data or settings"):
            actual = job(ShiftedInput(net), changed_data, out=tmp_path, **options)
        assert torch.equal(get_output(actual), get_output(job(ShiftedInput(net), changed_data, **options)))
    with pytest.raises(feint.InputError, match="returns different outputs"):
        job(ShiftedInput(tiny_net, shift=1), data, out=tmp_path)


def run_until_killed(run, call_count):
    """In a child process, call `run` and send SIGKILL at file operation number `call_count`."""

    def count_call(function, *args, **kwargs):
        nonlocal call_count
        call_count -= 1
        if not call_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    if not (child_pid := os.fork()):
        try:
            for name in ("fsync", "rename", "replace", "unlink"):
                setattr(os, name, partial(count_call, getattr(os, name)))
            run()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


@parametrize_jobs
@pytest.mark.skipif(not hasattr(os, "fork") or torch.get_num_threads() > 1, reason="forks, with one thread")
def test_ten_kills_during_writes_corrupt_nothing(job, tiny_net, digits, tmp_path):
    run = partial(job, tiny_net, digits[:12])
    expected, generator, kill_count = get_output(run()), random.Random(0), 0
    while kill_count < 10:
        exit_code = run_until_killed(partial(run, out=tmp_path), generator.randrange(1, 16))
        assert exit_code in (0, -signal.SIGKILL)
        kill_count += exit_code != 0
        try:
            assert torch.equal(get_output(feint.load(tmp_path)), expected)
        except feint.InputError:  # no save has committed yet
            assert not (tmp_path / "result.json").exists()
    assert torch.equal(get_output(run(out=tmp_path)), expected)


def test_gradient_masking_in_one_shard_reaudits_the_others(tiny_net, test_digits, monkeypatch):
    exhaustive_flags = []

    def attack_images(self, generator, exhaustive, report_progress):
        if not exhaustive_flags:
            self.diagnostics.append(Diagnostic.MASKED_GRADIENT)
        exhaustive_flags.append(exhaustive)
        self.broken |= exhaustive

    monkeypatch.setattr(ShardAudit, "attack_images", attack_images)
    result = feint.audit(tiny_net, test_digits[:12], eps=0.3)
    assert exhaustive_flags == [False] * 3 + [True] * 2
    assert Diagnostic.MASKED_GRADIENT.note in result.notes
    assert [bool(result.robust[shard::3].any()) for shard in range(3)] == [True, False, False]
