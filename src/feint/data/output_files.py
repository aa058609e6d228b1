"""Which files in a directory feint wrote, according to the result records in it."""

import filecmp
import json
from dataclasses import dataclass, field
from pathlib import Path

from feint.io.directories import ARCHIVES, RESULT_FILE


@dataclass
class OutputFiles:
    """The files that feint wrote in one directory."""

    names: set[str] = field(default_factory=set)
    # Never inputs: charts, and results for this directory's images, which a repeated command would read.
    excluded_names: set[str] = field(default_factory=set)
    archives: set[Path] = field(default_factory=set)  # the `earlier/<n>` directories


def find_output_files(directory: Path) -> OutputFiles:
    """Read the current and the archived result records of `directory`."""
    outputs = OutputFiles()
    archives = {path for path in directory.glob(f"{ARCHIVES}/*") if path.name.isdecimal()}
    for record_directory in (directory, *archives):
        try:
            record = json.loads((record_directory / RESULT_FILE).read_bytes())
            kind, names = record["kind"], set(record["files"])
            input_names = set(record["details"]["names"]) if kind == "attack" else set()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
            continue  # no record, or another program's file of that name
        outputs.archives = archives
        is_in_place = any((directory / name).exists() for name in input_names - names)
        if record_directory != directory:
            # Archiving leaves copies of the PNG files behind, unless the user has replaced them since.
            png_names = [name for name in names - outputs.names if name.endswith(".png")]
            names = set(filecmp.cmpfiles(directory, record_directory, png_names)[0])
        outputs.names |= names
        if kind == "classify" or is_in_place:
            outputs.excluded_names |= names
    return outputs
