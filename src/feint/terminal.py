"""Text for terminals and logs. File names, class names and error messages may contain any character."""

import re
from typing import TextIO

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Replace each control character in `text` with its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_line(text: str, stream: TextIO) -> None:
    """Print `text` as one line, escaping control characters and those that `stream` cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    line = escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)
    print(line, file=stream, flush=True)
