"""Run the README's program. With --update, also put its output and figure into the README."""

import argparse
import contextlib
import io
import re
import runpy
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"


def find_block(text: str, language: str) -> re.Match[str]:
    """Return the contents of the first fenced block of `language`."""
    block = re.search(rf"(?<=```{language}\n).*?(?=^```$)", text, re.MULTILINE | re.DOTALL)
    if not block:
        raise ValueError(f"{README} has no block of language {language!r}")
    return block


def run_program(source: str) -> None:
    # In a file, because labels and errors quote the model's source.
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory) / "readme.py"
        script.write_text(source, encoding="utf-8")
        runpy.run_path(str(script), run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    should_update, text = parser.parse_args().update, README.read_text(encoding="utf-8")
    source = find_block(text, "python")[0]
    if not should_update:
        return run_program(source)
    with (
        contextlib.chdir(ROOT / "docs/images"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        run_program(source)
    start, end = find_block(text, "text").span()
    README.write_text(text[:start] + output.getvalue() + text[end:], encoding="utf-8")


if __name__ == "__main__":
    main()
