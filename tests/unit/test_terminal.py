import errno
import io
import itertools
import sys
import unicodedata
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint import progress
from feint.errors import is_out_of_memory, wrap_input_errors
from feint.terminal import escape_controls, print_line


def test_every_control_character_is_escaped_and_letters_are_kept():
    controls = "".join(
        c for c in map(chr, range(0x10000)) if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")
    )
    assert escape_controls(controls + "\u202e").isprintable()
    assert escape_controls("猫\u3000é\\ \x1b[2J") == "猫\u3000é\\ \\x1b[2J"


@pytest.mark.parametrize(
    ("encoding", "expected"), [("ascii", r"\xe9\u732b"), ("cp1252", r"é\u732b"), ("utf-8", "é猫")]
)
def test_line_fits_the_stream_encoding(encoding, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
    print_line("é猫\udcff", stream)
    assert stream.buffer.getvalue().decode(encoding) == expected + "\\udcff\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids control characters in file names")
@pytest.mark.parametrize("is_readable", [True, False])
def test_command_escapes_file_names(is_readable, cli, tmp_path):
    file = tmp_path / "\x1b[31m.png"
    file.touch()
    if is_readable:
        Image.new("L", (28, 28)).save(file)
    _, out, error = cli("classify", file, "--model", "small-cnn")
    assert "\x1b" not in out + error
    assert r"\x1b[31m" in out + error


def test_python_error_and_repr_escape_class_names():
    model = feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), classes=["a\x1b", "b\x1b"])
    assert r"\x1b" in repr(feint.classify(model, torch.rand(1, 1, 2, 2)))
    assert str(feint.InputError("a\x1b")) == r"a\x1b"


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("bad allocation"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
        RuntimeError("Invalid buffer size: 14.00 GB"),
        Exception("[ONNXRuntimeError] : 6 : Failed to allocate memory for requested buffer of size 8"),
    ],
    ids=repr,
)
def test_out_of_memory_error_is_not_wrapped(error):
    with pytest.raises(type(error)) as raised, wrap_input_errors("Cannot run"):
        raise error
    assert raised.value is error


@pytest.mark.parametrize(
    "error",
    [RuntimeError("shape mismatch"), OSError("out of memory.png"), feint.InputError("out of memory.png")],
)
def test_other_errors_are_not_out_of_memory(error):
    assert not is_out_of_memory(error)


@pytest.mark.parametrize(
    ("step_seconds", "show", "expected"),
    [(4, True, "feint: Step\\x1b: 30% done after 12 s.\n"), (0.5, True, ""), (4, False, "")],
)
def test_long_phase_logs_one_line_to_a_pipe(step_seconds, show, expected, capsys, monkeypatch):
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(
        progress, "time", SimpleNamespace(monotonic=itertools.count(0, step_seconds).__next__)
    )
    with progress.track_progress("Step\x1b", 10, show) as update:
        for done in range(1, 11):
            update(done)
    assert capsys.readouterr().err == expected
