"""`certify`: certified robustness by bound propagation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.certification.result import CertificationResult
from feint.certification.verifier import BoundVerifier
from feint.data.dataset import Data
from feint.execution.evaluator import Evaluator
from feint.execution.profile import ProfileDepth
from feint.io.directories import PathLike
from feint.jobs.lifecycle import start_job
from feint.jobs.prediction import predict_dataset
from feint.jobs.sharding import MAX_SHARD_PIXELS, ShardOutput
from feint.models.classifier import as_classifier
from feint.progress import ProgressCallback
from feint.threat_models import ThreatModel, get_threat_model

MAX_SHARD_IMAGES = 512


@dataclass(frozen=True)
class _Columns:
    labels: Tensor
    correct: Tensor
    margin: Tensor


@torch.inference_mode(False)
def certify(
    model: nn.Module,
    data: Any,
    *,
    eps: float,
    norm: str | ThreatModel = "linf",
    out: PathLike | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> CertificationResult:
    """Prove that no perturbation within `eps` changes the prediction, including floating-point rounding.

    It uses interval bound propagation (Gowal et al. 2018) and CROWN-IBP (Zhang et al. 2020). An uncertified
    image may still be robust: the bounds are loose, unless `harden(against="certified")` trained the model.

    Args:
        model: A feed-forward network of linear, convolution, BatchNorm, ReLU, pooling and residual layers.
        data: The test images. Without labels, the model's predictions are certified.
        eps: The perturbation budget, in [0, 1] pixel units.
        norm: "linf" or "l2".
        out: A directory for the checkpoints and the result. The same call resumes.
        include_training: Also count the images that feint trained the model on.
        seed: Seeds the checks of the model.
        progress: Whether to report progress.

    Returns:
        Per image, `certified` and a lower bound on the `margin`; and `certified_accuracy`.

    Raises:
        InputError: An argument is invalid, or there is no sound bound for the model or the norm.
    """
    threat_model = get_threat_model(norm)
    threat_model.check_eps(eps)
    classifier = as_classifier(model)  # a list of models is refused
    with start_job(
        classifier,
        data,
        seed=seed,
        progress=progress,
        include_training=include_training,
        depth=ProfileDepth.THOROUGH,
    ) as job:
        verifier = BoundVerifier(job.evaluator, job.data.get_sample(), threat_model)
        settings = {"eps": float(eps), "norm": threat_model.name, "seed": seed}
        job.open_run(settings | {"job": "certify"}, out)

        def certify_shard(
            indices: Tensor, _: torch.Generator, report_progress: ProgressCallback
        ) -> ShardOutput:
            shard, logits = predict_labels(job.evaluator, job.load_shard(indices))
            assert shard.labels is not None
            margin = verifier.compute_margins(
                shard, float(eps), lambda count: report_progress(count / len(shard))
            )
            return ShardOutput(_Columns(shard.labels, logits.argmax(1) == shard.labels, margin))

        shard_size = min(MAX_SHARD_IMAGES, MAX_SHARD_PIXELS // job.data.pixels.shape[1:].numel())
        merged = job.map_shards(certify_shard, max(shard_size, verifier.batch_size), "Certifying")
    columns = merged.get_columns(_Columns)
    result = CertificationResult(
        **job.get_result_fields(),
        settings=settings | {"device": str(job.device)},
        labels=columns.labels,
        true_labels=job.data.labels is not None,
        correct=columns.correct,
        certified=columns.margin > 0,
        margin=columns.margin,
    )
    return job.finalize_result(result, out)


def predict_labels(evaluator: Evaluator, data: Data) -> tuple[Data, Tensor]:
    """Return `data`, labeled with the predictions if it has no labels, and its mean logits over draws."""
    logits = predict_dataset(
        evaluator, data, lambda rows: evaluator.sample_logits(data.take(rows)).mean(0).float().cpu()
    )
    return Data(data.pixels, logits.argmax(1) if data.labels is None else data.labels, data.classes), logits
