import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import tdmarl
from tdmarl.cli import main
from tdmarl.cli._options import parse_run
from tdmarl.config import Parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    for config in blocks(page, "yaml"):
        Path("config.yaml").write_text(config)
        assert main(["plan", "--config", "config.yaml"]) == 0
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:2] in (["tdmarl", "train"], ["tdmarl", "plan"]) and "--resume" not in words:
            assert main(["plan", *words[2:]]) == 0
    links = r'(?:\]\(|src=")(?!https?:)([^)#"]+)'
    for target in re.findall(links, page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_tutorial_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for language, file, code in re.findall(r'(?s)```(\w+)(?: title="(.+?)")?\n(.*?)```', text):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            assert not any(main(shlex.split(line)[1:]) for line in code.splitlines())


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.stem)
def test_a_tuned_config_is_read(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    config, _ = parse_run(Parser(), ["--config", str(file)], [])
    assert config.frames >= 100_000


def public_modules():
    packages = (each.name for each in pkgutil.iter_modules(tdmarl.__path__))
    names = [f"tdmarl.{name}" for name in packages if name[0] != "_" and name != "keys"]
    return [tdmarl, *map(importlib.import_module, names)]


def test_the_api_page_lists_the_public_names():
    sections = re.split(r"## (\S+)\n", (ROOT / "docs/api.md").read_text(encoding="utf-8"))[1:]
    listed = {
        package: sorted(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", text))))
        for package, text in zip(sections[::2], sections[1::2], strict=True)
    }
    assert listed == {module.__name__: sorted(module.__all__) for module in public_modules()}
