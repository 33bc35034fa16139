"""MkDocs hooks that make README.md the home page, and keep links to the repository's other files working."""

import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def home_page():
    """Returns README.md with its links rewritten as if it were in docs/."""
    text = (ROOT / "README.md").read_text("utf-8")
    text = re.sub(r"\]\((?!#|https?:)", "](../", text)
    return text.replace("](../docs/", "](")


def on_files(files, config):
    """Adds the home page, and a plain-text copy of each file outside docs/ that a page links to."""
    files.append(File.generated(config, "index.md", content=home_page()))
    linked = set()
    for page in files.documentation_pages():
        linked.update(path for _, path in LINK_OUT_OF_DOCS.findall(page.content_string))
    for path in sorted(linked):
        if (ROOT / path).is_file():
            files.append(File.generated(config, f"source/{path}.txt", abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, **_):
    """Points links out of docs/ at those copies. A link to a folder becomes plain text."""

    def relink(match):
        label, path = match.groups()
        return label if (ROOT / path).is_dir() else f"[{label}](source/{path}.txt)"

    return LINK_OUT_OF_DOCS.sub(relink, markdown)
