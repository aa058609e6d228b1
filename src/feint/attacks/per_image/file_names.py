"""File names for adversarial examples."""

import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

MAX_STEM_BYTES = 200  # file systems allow 255


def assign_file_names(names: Iterable[str], directory: Path, inputs: Iterable[Path]) -> list[str]:
    """Return `<stem>.png` for each name, numbered where it would collide with an output or an input file."""
    directory = directory.resolve()
    paths = (variant for path in inputs for variant in (path, path.resolve()))
    used = {_normalize_name(path.name) for path in paths if path.parent.resolve() == directory}
    counters: dict[str, itertools.count[int]] = {}
    file_names = []
    for name in names:
        stem = Path(name).stem.encode(errors="replace")[:MAX_STEM_BYTES].decode(errors="ignore")
        file_name = f"{stem}.png"
        while _normalize_name(file_name) in used:
            file_name = f"{stem}-{next(counters.setdefault(_normalize_name(stem), itertools.count(2)))}.png"
        used.add(_normalize_name(file_name))
        file_names.append(file_name)
    return file_names


def _normalize_name(name: str) -> str:
    """Some file systems ignore case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()
