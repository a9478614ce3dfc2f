"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page: Path, language: str) -> list[str]:
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


def write_examples(directory: Path) -> list[Path]:
    """Write each Python block to the file that its first line names, or else to a numbered one."""
    written = []
    for number, code in enumerate(code for page in PAGES for code in blocks(page, "python")):
        named = re.match(r"# (\w+\.py)\n", code)
        written.append(directory / (named[1] if named else f"example_{number}.py"))
        written[-1].write_text(code)
    return written
