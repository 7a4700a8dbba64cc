"""For MkDocs: pages from the README, the linked scripts, the docstrings and the help."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from tdmarl.cli import main

ROOT = Path(__file__).parents[1]
SCRIPTS = "recipes", "configs", "benchmarks"


def public_names() -> dict[str, list[str]]:
    """By package, each under the first that `api.md` lists it in."""
    sections = re.split(r"## (\S+)\n", (ROOT / "docs/api.md").read_text(encoding="utf-8"))[1:]
    found = {}
    for package, text in zip(sections[::2], sections[1::2], strict=True):
        cells = re.findall(r"(?m)^\|([^|]+)\|(?! as above)", text)
        found[package] = re.findall(r"`(\w+)`", "".join(cells))
    return found


def options_page() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(["train", "--help", "all"])
    return f"# Options\n\nThis is `tdmarl train --help all`.\n\n```text\n{text.getvalue()}```\n"


def on_config(config: Any) -> None:
    pages = [f"reference/{name}.md" for name in ("options", *public_names())]
    config.nav.append({"API reference": pages})


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = {
        "index.md": re.sub(r'(\]\(|src=")docs/', r"\1", readme.replace("CHANGELOG", "changelog"))
    }
    pages["changelog.md"] = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    pages["reference/options.md"] = options_page()
    for path in (path for folder in SCRIPTS for path in sorted((ROOT / folder).glob("*.*"))):
        name, code = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
        pages[f"{name}.md"] = f"# {name}\n\n```{path.suffix[1:]}\n{code}```\n"
    for package, names in public_names().items():
        entries = "".join(f"::: {package}.{name}\n\n" for name in names)
        pages[f"reference/{package}.md"] = f"# {package}\n\n{entries}"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "api.md":
        markdown = re.sub(r"(?m)^## (\S+)$", r"## [\1](reference/\1.md)", markdown)
    return re.sub(
        rf"\]\(((?:\.\./)*)\.\./((?:{'|'.join(SCRIPTS)})/[\w.]+)\)", r"](\1\2.md)", markdown
    )
