"""Finding the image files below a directory. A file that may be an image is listed or refused."""

import os
from pathlib import Path

from PIL import Image

from feint.data.output_files import find_output_files
from feint.errors import InputError, wrap_input_errors
from feint.io.directories import recover_directory

# Pillow identifies these formats, but has no decoder for them or runs an external program.
UNDECODABLE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
UNSUPPORTED_IMAGE_SUFFIXES = {
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jxr", ".exr", ".hdr", ".svg", ".eps", ".wmf", ".emf"),
    *(".dcm", ".dicom", ".ima", ".nii", ".mha", ".nrrd", ".svs", ".ndpi", ".czi", ".nd2"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"),
}
NON_IMAGE_SUFFIXES = {
    *(".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".html"),
    *(".db", ".sqlite", ".ini", ".lnk", ".log", ".cache", ".py", ".pyc", ".ipynb"),
    *(".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods", ".odt", ".pptx"),
    *(".safetensors", ".partial", ".pt", ".pth", ".ckpt", ".bin", ".onnx", ".h5", ".hdf5", ".pkl"),
    *(".parquet", ".arrow", ".npz", ".mat", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mp3", ".wav"),
}
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
HEADER_BYTES = 1024


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in the extension of an image format."""
    return name[name.rfind(".") :].lower() in Image.registered_extensions()


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories in sorted order, except hidden ones and those like `__MACOSX`."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith((".", "__"))]
    return [directory / name for name in sorted(names)]


def find_image_files(directory: Path) -> list[Path]:
    """List the image files below `directory` in sorted order, following symbolic links.

    Files that feint wrote are listed only if there are no other images; archived results never are.
    """
    walker = _DirectoryWalker()
    walker.visit_directory(directory, ())
    if files := walker.input_files or walker.output_files:
        return files
    raise InputError(f"{directory} has no image files (such as .jpg, .png, .webp or .tif).")


class _DirectoryWalker:
    def __init__(self) -> None:
        self.input_files: list[Path] = []
        self.output_files: list[Path] = []
        formats = Image.registered_extensions().items()
        self._image_suffixes = {suffix for suffix, name in formats if name not in UNDECODABLE_FORMATS}
        self._archives: set[Path] = set()
        # By resolved path: the path of the first visit, or None if the directory has no images.
        self._visited: dict[Path, Path | None] = {}

    def visit_directory(self, directory: Path, ancestors: tuple[Path, ...]) -> None:
        resolved = directory.resolve()
        if resolved in ancestors:  # a cycle, whose files are already being listed
            return
        if any(resolved in ancestor.parents for ancestor in ancestors):
            raise InputError(f"{directory} links to {resolved}, which contains it. Remove the link.")
        if resolved in self._visited:
            if first_path := self._visited[resolved]:
                raise InputError(f"{directory} is {first_path}, so images would count twice. Remove a link.")
            return
        previous_count = len(self.input_files) + len(self.output_files)
        with wrap_input_errors(f"Cannot read the directory {directory}", "Fix its permissions, or move it."):
            self._visit_entries(directory, (*ancestors, resolved))
        has_images = len(self.input_files) + len(self.output_files) > previous_count
        self._visited[resolved] = directory if has_images else None

    def _visit_entries(self, directory: Path, ancestors: tuple[Path, ...]) -> None:
        recover_directory(directory)  # a killed save leaves outputs that no record lists
        entries = sorted(os.scandir(directory), key=lambda entry: os.path.normcase(entry.name))
        outputs = find_output_files(directory)
        self._archives |= outputs.archives
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORIES:
                continue
            path = directory / entry.name
            if entry.is_dir():
                if path not in self._archives:
                    self.visit_directory(path, ancestors)
            elif self._is_image(entry, path) and entry.name not in outputs.excluded_names:
                (self.output_files if entry.name in outputs.names else self.input_files).append(path)

    def _is_image(self, entry: os.DirEntry[str], path: Path) -> bool:
        suffix = path.suffix.lower()
        if suffix in NON_IMAGE_SUFFIXES and not path.name.lower().endswith(".nii.gz"):
            return False
        if not entry.is_file():
            if not path.exists():
                raise InputError(f"{path} links to {path.readlink()}, which is missing. Repair or remove it.")
            return False  # a socket, pipe or device
        if suffix in self._image_suffixes:
            return True
        if suffix in UNSUPPORTED_IMAGE_SUFFIXES or _is_binary(path):
            raise InputError(
                f"{path} may be an image, but Pillow reads no format with the extension {suffix!r}. "
                "Convert it to PNG, correct its extension, or move it out of the directory."
            )
        return False


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" in file.read(HEADER_BYTES)
