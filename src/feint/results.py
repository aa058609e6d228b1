"""The base classes of results, which state a finding, save, load, plot and display themselves."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from feint.class_names import check_same_classes
from feint.errors import InputError, check_choice, wrap_input_errors
from feint.io.directories import RESULT_FILE, PathLike, write_directory_atomically
from feint.io.lazy_array import LazyArray, Pixels
from feint.io.records import deserialize_record, serialize_record, write_json
from feint.io.tensor_files import open_lazy_array, read_tensors, write_tensors
from feint.reporting import page
from feint.reporting.components import build_report
from feint.reporting.pdf import write_pdf
from feint.reporting.plots import encode_png
from feint.reporting.print_size import parse_print_size
from feint.terminal import escape_controls

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

FORMAT = 1
DETAILS_FILE = "details.safetensors"
REPORT_FILE = "report.html"
PDF_FILE = "print.pdf"
MAX_LOADED_BYTES = 32 << 20  # the images of a larger result stay on disk
TOP_LEVEL_KEYS = ("model", "settings", "seconds", "notes", "versions")  # the other keys are under "details"
VERSIONS = {package: version(package) for package in ("feint", "torch")}

# Writes a result's files into a staging directory.
FileWriter = Callable[[Path], None]
# Runs a `FileWriter` for an output directory, and returns whether it did.
DirectoryWriter = Callable[[Path, FileWriter], bool]


def _write_directory(directory: Path, write_files: FileWriter) -> bool:
    with write_directory_atomically(directory) as staging:
        write_files(staging)
    return True


class Reportable(ABC):
    """The methods that present a result or a score."""

    @abstractmethod
    def finding(self) -> str:
        """Return the outcome in a few sentences."""

    def plots(self) -> list[str]:
        """Return the names of the report's plots."""
        return list(self._get_plot_functions())

    def plot(self, name: str | None = None) -> Figure:
        """Draw one of the report's plots.

        Args:
            name: One of `plots()`; by default the first.

        Returns:
            A matplotlib figure that is not registered with pyplot.

        Raises:
            InputError: The report has no plot of that name.
        """
        plot_functions = self._get_plot_functions()
        name = name or next(iter(plot_functions), "")
        check_choice("The plot's name", name, plot_functions)
        return plot_functions[name]()

    def png(self, name: str | None = None) -> bytes:
        """Return `plot(name)` encoded as PNG."""
        return encode_png(self.plot(name))

    def _repr_html_(self) -> str:
        return page.render_iframe(self._get_result())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {escape_controls(self.finding())}>"

    @abstractmethod
    def _get_result(self) -> Result: ...

    def _get_plot_functions(self) -> dict[str, Callable[[], Figure]]:
        report = build_report(self._get_result())
        sections = sorted(report.sections, key=lambda section: section.name != report.first_plot)
        return {section.name: section.plot for section in sections if section.plot}


@dataclass(kw_only=True, repr=False, eq=False)
class Result(Reportable):
    """What every job returns.

    Attributes:
        model: The name of the model.
        classes: Its class names.
        settings: The job's arguments, and how it ran.
        seconds: The job's duration.
        notes: Caveats that apply to the metrics.
        versions: The versions of feint and torch.
    """

    kind: ClassVar[str]
    # (stored key, file name) of the tensors that get their own file, because users distribute them.
    separate_files: ClassVar[tuple[tuple[str, str], ...]] = ()
    # (field name, stored key) of the per-image pixels, which may stay on disk.
    lazy_fields: ClassVar[tuple[tuple[str, str], ...]] = ()

    model: str
    classes: list[str]
    settings: dict[str, Any]
    seconds: float
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=VERSIONS.copy)

    def __post_init__(self) -> None:
        self._writer: DirectoryWriter = _write_directory
        if isinstance(scores := getattr(self, "scores", None), Score):
            scores.bind_result(self)

    @abstractmethod
    def compute_metrics(self) -> dict[str, Any]:
        """Return the main metrics, which `result.json` stores under "figures"."""

    def save(self, folder: PathLike, *, print_size: str | None = None) -> Path:
        """Write `report.html`, `result.json` and the tensors and images, then delete the run's checkpoint.

        Of the processes that shared the job, only the main process writes.

        Args:
            folder: The output directory. Files that would be replaced move to `earlier/<n>/` in it.
            print_size: A width such as "8cm", at which `print.pdf` has each adversarial image or patch.

        Returns:
            The path of the report.

        Raises:
            InputError: The directory cannot be written, or `print_size` does not apply to this result.
        """

        def write_files(staging: Path) -> None:
            if print_size is not None:
                write_pdf(self.list_printable_images(), parse_print_size(print_size), staging / PDF_FILE)
            self.write_files(staging)

        directory = Path(folder).expanduser()
        is_lazy = any(isinstance(getattr(self, name), LazyArray) for name, _ in self.lazy_fields)
        if self._writer(directory, write_files) and is_lazy:  # the files that it read may be gone
            vars(self).update(self.open_saved_images(directory))
        return directory / REPORT_FILE

    def as_json(self) -> dict[str, Any]:
        """Return the contents of `result.json`, without its list of files."""
        return self._serialize({})

    def set_writer(self, writer: DirectoryWriter) -> None:
        self._writer = writer

    def add_notes(self, notes: list[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def check_classes(self, classes: list[str]) -> None:
        check_same_classes(self.classes, classes, "this model")

    def append_scoring_model(self, finding: str, scoring_model: str) -> str:
        is_attacked_model = scoring_model in (self.model, *self.model.split(" + "))
        return finding if is_attacked_model else f"{finding} The score is on another model, {scoring_model}."

    def list_printable_images(self) -> list[tuple[str, Image]]:
        """Return the caption and the image of each page of `print.pdf`."""
        raise InputError(f"print_size applies to adversarial images and patches; got kind={self.kind!r}.")

    def open_saved_images(self, directory: Path) -> dict[str, Any]:
        """Return the attribute values with which the result reads its images lazily from `directory`."""
        return {name: self._open_lazy_field(directory, key) for name, key in self.lazy_fields}

    def write_files(self, directory: Path) -> None:
        """Write to a staging directory. A subclass writes its own files first, so that they are listed."""
        tensors: dict[str, Pixels] = {}
        record = self._serialize(tensors)
        for key, file_name in self.separate_files:
            write_tensors(directory / file_name, {key: tensors.pop(key)})
        write_tensors(directory / DETAILS_FILE, tensors)
        (directory / REPORT_FILE).write_text(page.render(self), encoding="utf-8", errors="replace")
        write_json(
            directory / RESULT_FILE, record | {"files": sorted(file.name for file in directory.iterdir())}
        )

    @classmethod
    def read_files(cls, directory: Path, record: dict[str, Any]) -> Self:
        files = [directory / name for name in (DETAILS_FILE, *dict(cls.separate_files).values())]
        is_large = sum(file.stat().st_size for file in files if file.exists()) > MAX_LOADED_BYTES
        lazy_keys = [key for _, key in cls.lazy_fields if is_large]
        tensors: dict[str, Pixels] = {key: cls._open_lazy_field(directory, key) for key in lazy_keys}
        for file in files:
            tensors |= read_tensors(file, lazy_keys)
        with wrap_input_errors(f"{directory / RESULT_FILE} is damaged"):
            values = record["details"] | {key: record[key] for key in TOP_LEVEL_KEYS}
            result: Self = deserialize_record(cls, values, tensors)
        return result

    @classmethod
    def _open_lazy_field(cls, directory: Path, key: str) -> LazyArray:
        return open_lazy_array(directory / dict(cls.separate_files).get(key, DETAILS_FILE), key)

    def _get_result(self) -> Result:
        return self

    def _serialize(self, tensors: dict[str, Pixels]) -> dict[str, Any]:
        details = serialize_record(self, tensors)
        top_level = {key: details.pop(key) for key in TOP_LEVEL_KEYS}
        header = {"format": FORMAT, "kind": self.kind, "finding": self.finding()}
        figures = serialize_record(self.compute_metrics(), {})
        return header | {"figures": figures, **top_level, "details": details}


class Score(Reportable):
    """A result's held-out score. It saves, plots and displays as that result does with this score."""

    def bind_result(self, result: Result) -> Self:
        self._result = result
        return self

    @property
    def notes(self) -> list[str]:
        """The notes of the result that was scored."""
        return self._result.notes

    def finding(self) -> str:
        """Return the result's finding with this score, even if the result has been scored again since."""
        return self._get_result().finding()

    def save(self, folder: PathLike) -> Path:
        """Save the result with this score to the directory `folder`, and return the path of the report."""
        result: Any = self._result  # not a copy: saving may move the images that it reads
        latest_scores, result.scores = result.scores, self
        try:
            return self._result.save(folder)
        finally:
            result.scores = latest_scores

    def _get_result(self) -> Result:
        result: Any = copy.copy(self._result)
        result.scores = self
        return cast(Result, result)
