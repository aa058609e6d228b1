"""Transactional writes to an output directory: a failure or a kill leaves its previous contents."""

import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from feint.errors import InputError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

RESULT_FILE = "result.json"
ARCHIVES = "earlier"
_STAGING_PREFIX = ".feint-"
_STAGING_LOCK = "lock"
_JOURNAL = ".feint-journal"


class WriteError(InputError):
    """An output directory cannot be written. The result is intact, and can be saved elsewhere."""


def check_writable(directory: PathLike) -> Path:
    """Test a write in the nearest existing ancestor of `directory`, and return that ancestor."""
    path = Path(directory).expanduser().absolute()
    try:
        existing = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise _describe_write_error(directory, error) from error
    return existing


@contextmanager
def write_directory_atomically(directory: PathLike, staging_parent: Path | None = None) -> Iterator[Path]:
    """Yield a staging directory whose files move into `directory` once all are written.

    Files that they replace move to `directory/earlier/<n>/`. A failed write raises `WriteError`, and leaves
    the previous contents. `staging_parent` is a subdirectory of `directory` to hold the staging directory.
    """
    directory = Path(directory).expanduser()
    try:
        with _create_directory(directory), _open_staging(directory, staging_parent) as staging:
            yield staging
            with _lock_path(directory):
                _roll_back(directory)
                try:
                    _commit(staging, directory)
                finally:
                    _roll_back(directory)
    except OSError as error:
        raise _describe_write_error(directory, error) from error


def recover_directory(directory: Path) -> None:
    """Undo a save to `directory` that was killed while it moved its files, or wait for one that is running.

    The previous version is restored, not the new one completed: its checkpoint still exists, so the same
    command resumes even where `directory` is also its input.
    """
    if not os.path.lexists(directory / _JOURNAL):
        return
    try:
        with _lock_path(directory):
            _roll_back(directory)
    except OSError as error:
        raise InputError(
            f"Cannot undo an interrupted save to {directory} ({error.strerror or error}). "
            "Make the directory writable, or open a copy."
        ) from error


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents, and remove those that a failure leaves empty."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for path in created:
                path.rmdir()
        raise


@contextmanager
def _open_staging(directory: Path, staging_parent: Path | None) -> Iterator[Path]:
    """Yield an empty directory, locked while in use, after removing the unlocked ones of killed saves."""
    parent = staging_parent if staging_parent and staging_parent.is_dir() else directory
    with ExitStack() as stack:
        with _lock_path(directory):  # so that no other save finds the new directory before it is locked
            for other in {*directory.glob(f"{_STAGING_PREFIX}*"), *parent.glob(f"{_STAGING_PREFIX}*")}:
                _remove_if_abandoned(other)
            root = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            stack.enter_context(_lock_path(root / _STAGING_LOCK))
        (staging := root / "files").mkdir()
        yield staging


def _remove_if_abandoned(root: Path) -> None:
    if root.is_symlink() or not root.is_dir():
        return
    with suppress(OSError):
        with _lock_path(root / _STAGING_LOCK, blocking=False):
            pass
        (root / _STAGING_LOCK).unlink()  # on Windows, this fails while its owner has the file open
        shutil.rmtree(root)


@contextmanager
def _lock_path(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an advisory lock on a directory or a lock file. The kernel releases it if the process dies.

    Where the file system has no locks, a blocking call goes on without one and a non-blocking call raises.
    """
    if sys.platform == "win32":
        with ExitStack() if path.is_dir() else path.open("ab"):
            yield
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if blocking:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _commit(staging: Path, directory: Path) -> None:
    """Move the files under a journal, whose removal is the commit point.

    JSON leaves first and arrives last, so that other tools never see it beside another version's files.
    """
    written = sorted((file.name for file in staging.iterdir()), key=lambda name: name.endswith(".json"))
    replaced = [name for name in reversed(written) if os.path.lexists(directory / name)]
    # A previous result is archived as a whole. Its images may be inputs of the new one, so they also stay.
    remaining = _list_result_files(directory) - set(replaced) if RESULT_FILE in replaced else set()
    copied = {name for name in remaining if name.endswith(".png")}
    moved = [*replaced, *remaining - copied]
    number = next(index for index in itertools.count(1) if not (directory / ARCHIVES / str(index)).exists())
    journal = staging.with_name(_JOURNAL)
    journal.write_text(json.dumps({"archive": number, "written": written, "moved": moved}))
    journal.rename(directory / _JOURNAL)
    archive = directory / ARCHIVES / str(number)
    if moved:
        archive.mkdir(parents=True)
    for name in copied:
        shutil.copy2(directory / name, archive)
    for name in moved:
        (directory / name).rename(archive / name)
    for name in written:
        (staging / name).rename(directory / name)
    (directory / _JOURNAL).unlink()


def _roll_back(directory: Path) -> None:
    """Undo the commit that the journal describes, if there is one. It is idempotent, and can be killed."""
    if not (journal := directory / _JOURNAL).exists():
        return
    try:
        entries = json.loads(journal.read_bytes())
        archive = directory / ARCHIVES / str(int(entries["archive"]))
        written, moved = set(entries["written"]), set(entries["moved"])
        if not archive.resolve().is_relative_to(directory.resolve()):
            raise ValueError(f"{archive} links outside the directory")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{journal} is damaged ({error}). Check the files beside it, then delete it."
        ) from error
    # Only directory entries are touched, so that a journal cannot name a path outside the directory.
    archived = moved & {path.name for path in archive.glob("*")}
    uncommitted = (written - moved) | archived
    for path in list(directory.iterdir()):
        if path.name in uncommitted:
            _remove_path(path)
    for name in sorted(archived, key=lambda name: name.endswith(".json")):
        (archive / name).rename(directory / name)
    for image in archive.glob("*.png"):
        if (directory / image.name).exists():
            image.unlink()
    with suppress(OSError):
        archive.rmdir()
        archive.parent.rmdir()
    journal.unlink()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _list_result_files(directory: Path) -> set[str]:
    with suppress(ValueError, KeyError, TypeError):  # a file of that name that is not feint's
        listed = set(json.loads((directory / RESULT_FILE).read_bytes())["files"])
        return listed & {file.name for file in directory.iterdir()}
    return set()


def _describe_write_error(directory: PathLike, error: OSError) -> WriteError:
    advice = "Choose another output directory."
    with suppress(OSError):
        if any(Path(directory).glob("checkpoint-*")):
            advice = (
                "Free some space or restore write access; the same command then resumes from its checkpoint."
            )
    return WriteError(f"Cannot write to {directory} ({error.strerror or error}). {advice}")
