"""`query`: black-box attacks on a model that returns only labels or scores."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.attacks.blackbox.client import ModelClient
from feint.attacks.blackbox.responses import Responses
from feint.attacks.blackbox.shard import QueryColumns, QueryJob
from feint.attacks.blackbox.surrogate_prior import check_surrogate_classes
from feint.attacks.ensemble import open_ensemble
from feint.attacks.per_image.image_list import ImageList
from feint.attacks.per_image.image_set import ImageSet
from feint.attacks.per_image.result import AttackResult, check_output_directory
from feint.attacks.quantization import check_quantizable
from feint.class_names import check_same_classes, resolve_image_targets
from feint.criteria import Misclassification
from feint.data.dataset import Data, build_data
from feint.data.images import list_image_names
from feint.data.label_checks import check_label_alignment
from feint.data.selection import find_training_images
from feint.errors import InputError, check_choice, check_counts
from feint.execution.backends.precision import Precision
from feint.execution.batching import MAX_CPU_BATCH_SIZE
from feint.execution.model_state import preserve_model_state
from feint.execution.output_inference import check_single_label
from feint.io.directories import PathLike
from feint.io.lazy_array import iterate_blocks
from feint.io.pixels import compute_fingerprints, to_float, to_uint8
from feint.jobs.context import compute_run_hash
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import as_classifiers
from feint.jobs.runner import JobRunner
from feint.jobs.sharding import MergedShards
from feint.metrics import History, TopClasses
from feint.models.classifier import Classifier, as_classifier
from feint.models.outputs import OutputKind, zero_masked_logits
from feint.threat_models import TINY, ThreatModel, check_threat_model, get_threat_model
from feint.transforms.compose import Compose

MAX_QUERY_SHARD_PIXELS = 1 << 20  # more would exceed the CPU cache, and slow the search
MIN_BUDGET = 3  # the original, one candidate and its repeat
PROBE_IMAGE_COUNT, PROBE_TOLERANCE = 8, 0.01  # relative to their largest logit


@torch.inference_mode(False)
def query(
    predict: Callable[[Tensor], Any],
    images: Any,
    labels: Any = None,
    *,
    eps: float | None = None,
    sees: str = "label",
    budget: int = 1000,
    target: Any = None,
    norm: str | ThreatModel = "linf",
    starts: Any = None,
    surrogate: Any = None,
    quantize: bool = True,
    batch_size: int | None = None,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> AttackResult:
    """Run a decision-based or score-based black-box attack, which needs no gradients.

    If `predict` raises or you interrupt the search, the best examples so far are returned, with a note.

    Args:
        predict: A model, or a function from `[N, C, H, W]` images in [0, 1] to labels or scores. To give a
            function class names or preprocessing for files, wrap it in a `Classifier`.
        images: Files, directories, PIL images, tensors or a dataset.
        labels: The true classes; by default, the model's predictions.
        eps: The perturbation budget. An image's search stops at its first success within it. None spends
            all queries on minimizing the perturbation.
        sees: "label" uses only the top class, whatever `predict` returns; "scores" uses the scores.
        budget: The maximum number of queries per image, including the original and the verification.
        target: A class index or name, one per image, or None for an untargeted attack.
        norm: "linf", "l2" or a `ThreatModel`.
        starts: For a targeted decision-based attack, one image of the target class, or one per image.
            By default, another of `images` is used if the model predicts the target for it.
        surrogate: A model with the same classes, or a list of them, whose gradients guide the search.
        quantize: Query and return 8-bit images.
        batch_size: The maximum number of images in one call of `predict`.
        out: A directory that the results stream to, and are saved in at the end. The same call resumes: it
            queries the originals again, and keeps the finished shards.
        checkpoints: As `out`, but without the final save.
        include_training: Count the images that feint trained the model on in the success rate.
        seed: Seeds the search.
        progress: Whether to report progress.

    Returns:
        The examples, with `queries` per image. An image without a success is returned unchanged.

    Raises:
        InputError: An argument is invalid, or the model's outputs or the labels are ambiguous or unsupported.
    """
    threat_model, classifier = get_threat_model(norm), as_classifier(predict)
    check_choice("sees", sees, ("label", "scores"))
    check_counts(MIN_BUDGET, budget=budget)
    check_counts(batch_size=batch_size)
    check_output_directory(out)
    if eps is not None:
        threat_model.check_eps(eps)
        eps = float(eps)
    surrogates = [] if surrogate is None else as_classifiers(surrogate)

    with ExitStack() as stack:
        client = ModelClient(stack.enter_context(preserve_model_state(classifier, seed)), sees)
        label_proxy = client.build_label_proxy()
        start_time, image_set = time.perf_counter(), ImageSet(images, None, label_proxy)
        data, sources = image_set.data, image_set.sources
        if sources and not quantize:
            raise InputError("quantize=False is for tensors; get those from load_images.")
        check_threat_model(threat_model, data.get_sample())
        if eps is not None and quantize:
            check_quantizable(data.pixels, eps, threat_model)
        shard_size = min(max(1, MAX_QUERY_SHARD_PIXELS // data.pixels.shape[1:].numel()), MAX_CPU_BATCH_SIZE)
        shard_size = max(shard_size, batch_size or 1)
        batch_size = min(batch_size or shard_size, classifier.max_batch_size or shard_size)
        start_images, ensemble = _load_starts(starts, data, classifier), None
        if surrogates:
            ensemble = stack.enter_context(open_ensemble(surrogates, data.get_sample(), seed))
            ensemble.prepare_gradients(Precision.FINE)
        batches = (data.take(slice(start, start + batch_size)) for start in range(0, len(data), batch_size))
        clean = client.query_originals(
            (to_float(to_uint8(batch)) if quantize else batch.clone() for batch in batches), batch_size
        )
        if labels is not None:
            data = build_data(data.pixels, labels, label_proxy)
        classes = data.get_class_names(classifier, client.list_classes(clean, data.labels, target))
        _check_labels(data, classes, client, clean)
        targets = resolve_image_targets(target, classes, len(data))
        reference_labels = clean.labels if data.labels is None else data.labels
        criterion = Misclassification.from_targets(targets, reference_labels)
        if ensemble:
            check_surrogate_classes(ensemble, criterion)
            if classifier.classes or clean.logits is not None:
                check_same_classes(classes, ensemble.primary.classes, ensemble.name)

        settings = {"eps": eps, "norm": threat_model.name, "sees": sees, "budget": budget, "survive": None}
        settings |= {"surrogate": ensemble.name if ensemble else None, "quantize": quantize, "seed": seed}
        device = client.model.get_first_weight().device
        runner = JobRunner(data=data, device=device, seed=seed, progress=progress, start_time=start_time)
        job = QueryJob(
            runner=runner,
            client=client,
            images=image_set,
            clean=clean,
            criterion=criterion,
            threat_model=threat_model,
            eps=eps,
            budget=budget,
            quantize=quantize,
            starts=start_images,
            ensemble=ensemble,
        )
        models = [(model, classes) for model in (classifier, *surrogates)]
        compute_hash = partial(compute_run_hash, models, data, settings, _iterate_hash_parts(job, targets))
        runner.join_run(compute_hash, checkpoints or out, _build_probe(client, clean), PROBE_TOLERANCE)
        merged = _attack_shards(job, shard_size)

    columns = merged.get_columns(QueryColumns)
    observed_classes = client.list_classes(clean, criterion.classes, columns.after[:, 0])
    result = AttackResult(
        model=classifier.name,
        classes=data.get_class_names(classifier, observed_classes),
        settings=settings,
        notes=job.list_notes(columns),
        names=list_image_names(sources, len(data)),
        original_pixels=columns.original_pixels,
        pixels=columns.pixels,
        labels=reference_labels.clone(),
        has_true_labels=data.labels is not None,
        targets=targets,
        success=columns.success,
        distance=columns.distance,
        before=TopClasses(columns.before, columns.before_probabilities),
        after=TopClasses(columns.after, columns.after_probabilities),
        history=History(torch.empty(0, len(data)), torch.empty(0, len(data))),
        queries=columns.queries,
        improvements=columns.list_improvements(),
        excluded=None if include_training else find_training_images(data, classifier),
        seconds=runner.seconds,
    )
    result.attach_sources(sources, ImageList(merged.files), Compose(), image_set.preprocessing)
    return runner.finalize_result(result, out)


def _attack_shards(job: QueryJob, shard_size: int) -> MergedShards:
    """If one shard finds that the model is random, the other shards' successes are tested again."""
    merged = job.runner.map_shards(partial(job.attack_shard, None), shard_size, "Querying")
    columns = merged.get_columns(QueryColumns)
    indices = (columns.success & ~columns.is_random).nonzero()[:, 0]
    if not (columns.is_random.any() and len(indices)):
        return merged
    retest = partial(job.attack_shard, columns)
    return job.runner.map_shards(retest, shard_size, "Retesting", indices=indices, stage=1)


def _iterate_hash_parts(job: QueryJob, targets: Tensor) -> Iterator[Tensor | bytes]:
    yield targets
    yield from job.images.iterate_contents()
    yield from () if job.starts is None else iterate_blocks(job.starts)
    if not job.threat_model.is_built_in:
        yield fingerprint_component(job.threat_model)


def _build_probe(client: ModelClient, clean: Responses) -> Tensor:
    """Return responses that a resumed run must get too, since the run hash cannot cover a remote model."""
    if client.is_random:
        return torch.empty(0)
    if clean.logits is None:
        return clean.labels.float()
    logits = zero_masked_logits(clean.logits[:PROBE_IMAGE_COUNT]).flatten()
    scale = logits.abs().max().clamp_min(TINY)
    return torch.cat([logits / scale, scale.log()[None]])


def _load_starts(starts: Any, data: Data, model: Classifier) -> Tensor | None:
    if starts is None:
        return None
    pixels = build_data(starts, None, model).pixels[:]
    if len(pixels) not in (1, len(data)) or pixels.shape[1:] != data.pixels.shape[1:]:
        raise InputError(f"starts has shape {list(pixels.shape)}; pass one like the images, or one each.")
    return pixels.expand(data.pixels.shape)


def _check_labels(data: Data, classes: list[str], client: ModelClient, clean: Responses) -> None:
    """Run the checks of `validate_data` on the originals' responses, which costs no query."""
    data.check_labels(len(classes))
    if client.output_kind is OutputKind.SIGMOIDS:
        check_single_label(client.model, clean.labels, data.labels)
    predictions = dict(zip(data.compute_fingerprints().tolist(), clean.labels.tolist(), strict=True))
    check_label_alignment(
        data,
        classes,
        lambda images: torch.tensor([predictions[key] for key in compute_fingerprints(images).tolist()]),
    )
