"""`query` and `certify` resume from their shards, and end with the result of an uninterrupted run."""

from functools import partial

import pytest
import torch

import feint
from feint.attacks.blackbox import api as query_api
from feint.certification import api as certify_api
from feint.certification import verifier


class RemoteModel:
    """Counts queries, and fails from `max_query_count` on."""

    def __init__(self, net, max_query_count=10**9, error=ConnectionError):
        self.__name__, self.predict = "remote", net.forward
        self.query_count, self.max_query_count, self.error = 0, max_query_count, error

    def __call__(self, images):
        self.query_count += len(images)
        if self.query_count > self.max_query_count:
            raise self.error
        return self.predict(images)


@pytest.fixture
def query(test_digits, monkeypatch):
    monkeypatch.setattr(query_api, "MAX_CPU_BATCH_SIZE", 2)
    return partial(feint.query, images=test_digits[:6], eps=0.12, sees="scores", budget=60)


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_query_resumes_without_repeating_finished_shards(error, query, tiny_net, tmp_path):
    expected = query(complete := RemoteModel(tiny_net))
    with pytest.warns(UserWarning, match="same call resumes"):
        partial_result = query(RemoteModel(tiny_net, complete.query_count - 10, error), out=tmp_path)
    assert len(list(tmp_path.glob("checkpoint-*/*.safetensors"))) == 2
    assert torch.equal(feint.load(tmp_path).success, partial_result.success)

    actual = query(resumed := RemoteModel(tiny_net), out=tmp_path)
    assert resumed.query_count == 6 + (expected.queries[2::3] - 1).sum()
    assert not actual.notes
    assert not list(tmp_path.glob("checkpoint-*"))
    for name in ("images", "success", "queries", "improvements", "distance"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))


def test_query_does_not_resume_for_another_model(query, tiny_net, tmp_path):
    query(RemoteModel(tiny_net), checkpoints=tmp_path)
    other = RemoteModel(tiny_net)
    other.predict = lambda images: tiny_net(images) / 20
    with pytest.raises(feint.InputError, match="different outputs"):
        query(other, checkpoints=tmp_path)


def test_randomness_in_a_later_shard_revokes_earlier_successes(query, tiny_net):
    first_shard_count = int(query(RemoteModel(tiny_net), eps=0.4).queries[::3].sum()) + 4
    model, generator = RemoteModel(tiny_net), torch.Generator().manual_seed(0)

    def predict(images):
        noise = torch.randn(len(images), 10, generator=generator)
        return tiny_net(images) + noise * (model.query_count > first_shard_count)

    model.predict = predict
    result = query(model, eps=0.4)
    assert "random" in result.notes[-1]
    assert result.queries[::3].sum() > first_shard_count
    assert result.queries.sum() == model.query_count
    assert result.queries.max() <= 60


def test_certify_resumes(tiny_net, test_digits, tmp_path, monkeypatch):
    monkeypatch.setattr(certify_api, "MAX_SHARD_IMAGES", 4)
    monkeypatch.setattr(verifier, "MAX_BATCH_VALUES", 1)
    certify = partial(feint.certify, tiny_net, test_digits[:12], eps=0.01)
    expected, compute_margins, counts = certify(), verifier.BoundVerifier.compute_margins, []

    def interrupt_third_shard(self, data, *arguments):
        counts.append(len(data))
        if len(counts) == 3:
            raise KeyboardInterrupt
        return compute_margins(self, data, *arguments)

    monkeypatch.setattr(verifier.BoundVerifier, "compute_margins", interrupt_third_shard)
    with pytest.raises(KeyboardInterrupt):
        certify(out=tmp_path)
    assert torch.equal(certify(out=tmp_path).margin, expected.margin)
    assert counts == [4] * 4
    assert torch.equal(feint.load(tmp_path).certified, expected.certified)
