"""MkDocs hooks that add files from outside `docs/`, so that links work in the repository and on the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PATTERNS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "examples/*.py",
    "examples/*.ipynb",
    "src/feint/data/samples/CREDITS.md",
)


def on_files(files, config):
    for pattern in PATTERNS:
        for path in sorted(ROOT.glob(pattern)):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    """On the site, `docs/` and the repository root are one directory."""
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)
