"""Every recipe at its full length. Prints the Markdown rows of docs/recipes.md.

Usage: python benchmarks/recipes.py [NAME ...]
"""

import ast
import subprocess
import sys
import tempfile
from pathlib import Path

for recipe in sorted((Path(__file__).resolve().parents[1] / "recipes").glob("*.py")):
    is_a_part = recipe.stem == "onnx_robot"  # robots_over_udp starts it
    if recipe.stem in (sys.argv[1:] or [recipe.stem]) and not is_a_part:
        with tempfile.TemporaryDirectory() as folder:
            output = subprocess.check_output([sys.executable, recipe], cwd=folder, text=True)
        results = [x[12:] for x in output.splitlines() if x.startswith("evaluation: ")]
        about = ast.get_docstring(ast.parse(recipe.read_bytes())).splitlines()[0].split(" Usage")[0]
        link = f"[{recipe.stem}](../recipes/{recipe.name})"
        print(f"| {link} | {about} | {'<br>'.join(results)} |", flush=True)
