import re
import runpy
import sys
from pathlib import Path

import pytest
from tensordict.nn import set_composite_lp_aggregate

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.py"))
EXTENDING = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")


@set_composite_lp_aggregate(False)  # puts back what a recipe sets for the whole process
@pytest.mark.parametrize(
    "recipe",
    [pytest.param(x, marks=[pytest.mark.learning] * ("ray_train" in x.stem)) for x in RECIPES],
    ids=lambda path: path.stem,
)
@pytest.mark.slow
def test_a_recipe_is_short_and_runs(recipe, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(recipe), "2048"])
    runpy.run_path(str(recipe), run_name="__main__")
    assert re.match(r"evaluation: .*\d", capsys.readouterr().out.splitlines()[-1])
    assert len(recipe.read_text().splitlines()) <= (40 if recipe.name in EXTENDING else 85)
