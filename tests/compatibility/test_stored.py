"""Files written by earlier versions still open and resume. They never change; a new format adds its own."""

import html
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored_jobs import CHECKPOINTS, JOBS, load_inputs

import feint
from feint.training.record import get_training_record

STORED = Path(__file__).parents[1].joinpath("stored") / "format-1"
RESULT_KINDS = sorted(record.parent.name for record in STORED.glob("*/result.json"))
MARKER = 1234.5  # no run computes this value, so a result that holds it has read the checkpoint

# A checkpoint with another run hash is skipped with this warning.
pytestmark = pytest.mark.filterwarnings("error:.*is from a run with")


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_stored_result_opens_with_its_metrics(kind):
    stored = json.loads((STORED / kind / "result.json").read_text())
    actual = feint.load(STORED / kind).as_json()["figures"]  # it may have further keys
    assert {key: actual[key] for key in stored["figures"]} == stored["figures"]


@pytest.mark.parametrize("kind", RESULT_KINDS)
def test_stored_result_renders_its_report(kind, tmp_path):
    result = feint.load(STORED / kind)
    page = result.save(tmp_path).read_text(encoding="utf-8")
    assert result.finding() in html.unescape(page)
    assert page.count("<img") >= len(result.plots())


def test_stored_adversarial_file_reproduces_its_probabilities_on_stored_model():
    model, result = feint.load_model(STORED / "model"), feint.load(STORED / "attack")
    top = feint.classify(model, STORED / "attack" / result.files[0]).top
    torch.testing.assert_close(top.probabilities, result.after.probabilities)


def copy_checkpoint(job, directory):
    """Copy the job's checkpoint into `directory`; return the copy's path and tensors."""
    shutil.copytree(CHECKPOINTS / job, directory, dirs_exist_ok=True)
    (file,) = directory.rglob("*.safetensors")
    return file, {key: tensor.clone() for key, tensor in load_file(file).items()}


@pytest.mark.parametrize("job", ["attack", "attack-photos", "audit"])
def test_sharded_job_keeps_stored_shard_and_completes_the_rest(job, tmp_path):
    file, state = copy_checkpoint(job, tmp_path)
    metadata = json.loads(state["facts"].numpy().tobytes()) | {"seconds": MARKER}
    save_file(state | {"facts": torch.tensor(list(json.dumps(metadata).encode()), dtype=torch.uint8)}, file)
    model, (images, labels) = load_inputs()

    result = JOBS[job](model, (images, labels), checkpoints=tmp_path)

    stored_images = state["images/images"] if job == "audit" else state["images/pixels"] / 255
    actual_images, success = (
        (result.images, result.broken) if job == "audit" else (result.inputs, result.success)
    )
    assert len(state["rows"]) < len(images)
    assert result.seconds > MARKER
    assert torch.equal(actual_images[state["rows"]], stored_images)
    assert torch.equal(success, model(actual_images).argmax(1) != labels)
    assert success[1::2].any()  # the stored shard has the even rows


@pytest.mark.parametrize("job", ["universal", "patch"])
def test_universal_search_continues_from_stored_step(job, tmp_path):
    file, state = copy_checkpoint(job, tmp_path)
    state["search/log/2"].fill_(MARKER)  # the loss of every finished step
    save_file(state, file)

    losses = JOBS[job](*load_inputs(), checkpoints=tmp_path).history.loss

    assert (losses[:, 0] == MARKER).tolist() == [True] * 5 + [False] * 3
    assert losses.isfinite().all()


@pytest.mark.parametrize("job", ["train", "harden-universal", "harden-per-image", "harden-certified"])
def test_training_continues_from_stored_step_and_weights(job, tmp_path):
    file, state = copy_checkpoint(job, tmp_path)
    state["curve"][:, 0] = MARKER
    for key in state:
        if key.endswith("net.4.bias"):
            state[key] += MARKER  # a shift of all logits changes no prediction
    save_file(state, file)
    model, (images, labels) = load_inputs()

    trained = JOBS[job](model, (images, labels), checkpoints=tmp_path)

    history = get_training_record(trained).history
    assert (history.loss[:, 0] == MARKER).tolist() == [True] * 5 + [False] * 3
    torch.testing.assert_close(trained.net[4].bias, state["model/net.4.bias"], rtol=0, atol=0.1)
    assert torch.equal(trained(images / 255).argmax(1), labels)
