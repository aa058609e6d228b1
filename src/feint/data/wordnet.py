"""WordNet ids such as n01443537, resolved through timm's synset lists."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from feint.class_names import ClassLookup, find_class_offset, list_synonyms
from feint.errors import InputError, wrap_input_errors


def is_wordnet_id(label: str) -> bool:
    return re.fullmatch(r"n\d{8}", label) is not None


def find_wordnet_indices(
    wordnet_ids: Sequence[str], class_count: int, classes: Sequence[str] | None = None
) -> dict[str, int] | None:
    """Map `wordnet_ids` to the outputs of the ImageNet head that has `class_count` and `classes`, if any."""
    from timm.data.imagenet_info import infer_imagenet_subset

    offset = int(class_count == 1001)  # TensorFlow's background class
    subset = infer_imagenet_subset({"num_classes": class_count - offset})
    if subset is None:
        return None
    info = _load_synsets(subset)
    if classes is not None and find_class_offset(info.label_descriptions(), classes) is None:
        return None
    indices = {synset: index for index, synset in enumerate(info.label_names(), offset)}
    for wordnet_id in wordnet_ids:
        if wordnet_id not in indices:
            raise InputError(f"The model has the classes of {subset}, which lacks {wordnet_id}.")
    return {wordnet_id: indices[wordnet_id] for wordnet_id in wordnet_ids}


def find_wordnet_name(wordnet_id: str, lookup: ClassLookup) -> str:
    """Return the lemma or synonym of `wordnet_id` that names a class in `lookup`."""
    with wrap_input_errors(f"{wordnet_id} is neither a class of the model nor an ImageNet WordNet id"):
        lemma = _load_synsets("imagenet-1k").label_name_to_description(wordnet_id)  # covers every subset
    for name in (lemma, *list_synonyms(lemma)):
        if lookup.find_indices(name):
            return str(name)
    raise InputError(f"The model has no class for {wordnet_id} ({lemma}).")


@functools.lru_cache(2)
def _load_synsets(subset: str) -> Any:
    from timm.data.imagenet_info import ImageNetInfo

    return ImageNetInfo(subset)
