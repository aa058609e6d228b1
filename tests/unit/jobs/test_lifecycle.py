import pickle
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
from torch import Tensor, nn

import feint
from feint.io.lazy_array import LazyArray, Pixels
from feint.jobs.lifecycle import start_job
from feint.jobs.sharding import ShardOutput

IMAGES = torch.arange(40).view(10, 1, 2, 2) / 255


@dataclass
class Columns:
    values: Tensor = field(metadata={"stored as": "stored values"})
    images: Pixels
    kept: Tensor | None = None


@dataclass
class Metadata:
    image_count: int


def build_model():
    torch.manual_seed(0)
    return feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)))


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_shards_merge_in_image_order_and_later_stage_replaces_kept_rows(has_checkpoint, tmp_path):
    def process_first(indices, *_):
        return ShardOutput(Columns(indices, IMAGES[indices]), Metadata(len(indices)))

    def process_again(indices, *_):
        return ShardOutput(Columns(-indices, 1 - IMAGES[indices], kept=indices != 5))

    with start_job(build_model(), IMAGES, seed=0, progress=False) as job:
        job.open_run({}, tmp_path if has_checkpoint else None)
        first = job.map_shards(process_first, 4, "")
        second = job.map_shards(process_again, 4, "", indices=torch.tensor([2, 5, 9]), stage=1)

    assert first.get_metadata(Metadata) == [Metadata(4), Metadata(3), Metadata(3)]
    assert first.get_columns(Columns).values.tolist() == list(range(10))
    columns = second.get_columns(Columns)
    assert columns.values.tolist() == [0, 1, -2, 3, 4, 5, 6, 7, 8, -9]
    assert torch.equal(columns.images[:], IMAGES.where(columns.values.view(-1, 1, 1, 1) >= 0, 1 - IMAGES))
    assert isinstance(columns.images, LazyArray) == has_checkpoint


def test_training_images_of_every_model_are_excluded():
    models = [build_model(), build_model()]
    for model, rows in zip(models, (slice(2), slice(1, 4)), strict=True):
        model.training_fingerprints = feint.Data(IMAGES[rows], None).compute_fingerprints()
    with start_job(models, IMAGES, seed=0, progress=False, include_training=False) as job:
        assert torch.equal(job.data.images, IMAGES[4:])
        assert "4 images" in job.notes[0]
    with pytest.raises(feint.InputError, match="include_training=True"):
        start_job(models, IMAGES[:4], seed=0, progress=False, include_training=False).__enter__()


def test_checkpoint_is_deleted_when_the_result_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    result = feint.universal(build_model(), IMAGES, eps=0.1, steps=2, checkpoints=tmp_path / "run")
    assert list((tmp_path / "run").iterdir())
    pickle.loads(pickle.dumps(result)).save(tmp_path / "out")
    assert not list((tmp_path / "run").iterdir())


def test_entry_points_do_not_import_matplotlib():
    program = "import sys; from feint import *; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
