"""A report as text. Names stay text in each format."""

import csv
import io
import json
import math
import re
from collections.abc import Callable
from typing import Any

from tdmarl.analysis._report import Report, for_marl_eval
from tdmarl.analysis._statistics import Estimate

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{
        sign: f"{{{sign}}}" for sign in "[]*-`"
    },  # after a row's end or each other, these are syntax
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}


def _cell(estimate: Estimate | None) -> str:
    """With about four digits."""
    if estimate is None:
        return "none"
    size = max(abs(x) for x in estimate if x is not None)
    digits = 3 - math.floor(math.log10(size)) if size else 0
    value, low, high = (f"{x or 0:.{max(0, digits - (size < 1))}f}" for x in estimate)
    return value if estimate.low is None else f"{value} [{low}, {high}]"


def _tables(report: Report, name: Callable[[str], str]) -> list[list[list[str]]]:
    """Each starts with its header."""

    def text(label: str) -> str:
        return name(" ".join(label.split()))

    scores = [
        ["task", "setting", "runs", *(text(f"{x} {report.metric}") for x in ("final", "best"))]
    ]
    scores += [
        [text(x.task), text(x.setting), str(x.runs), _cell(x.final), _cell(x.best)]
        for x in report.scores
    ]
    if any(x.failed for x in report.scores):
        counts = ["failed or unfinished", *(str(x.failed) for x in report.scores)]
        scores = [[*row[:3], count, *row[3:]] for row, count in zip(scores, counts, strict=True)]
    if any(x.published for x in report.scores):
        figures = ["published", *(text(x.published or "") for x in report.scores)]
        scores = [[*row, figure] for row, figure in zip(scores, figures, strict=True)]
    pairs = [[text(x.setting), text(x.beats), _cell(x.probability)] for x in report.comparisons]
    return [scores, [["setting", "beats", "with probability"], *pairs]][: 1 + bool(pairs)]


def _markdown(report: Report) -> str:
    def escaped(name: str) -> str:  # an underscore within a word means nothing
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name)

    return "\n".join(
        "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
        for head, *rows in _tables(report, escaped)
    )


def _latex(report: Report) -> str:
    def table(head: list[str], *rows: list[str]) -> str:
        first, *rest = (" & ".join(row) + r" \\" for row in (head, *rows))
        begin = rf"\begin{{tabular}}{{{'ll':r<{len(head)}}}}"
        return "\n".join([begin, r"\hline", first, r"\hline", *rest, r"\hline", "\\end{tabular}\n"])

    tables = _tables(report, lambda name: name.translate(str.maketrans(_LATEX)))
    return "\n".join(table(*rows) for rows in tables)


def _csv(report: Report) -> str:
    def text(name: str) -> str:  # a spreadsheet would take it for a formula
        return f"'{name}" if name.lstrip()[:1] in ("=", "+", "-", "@") else name

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(["statistic", "metric", "task", "setting", "beats", "runs", *Estimate._fields])
    for x in report.scores:
        names = [text(name) for name in (report.metric, x.task, x.setting, "")]
        if x.final and x.best:
            writer.writerow(["final", *names, x.runs, *x.final])
            writer.writerow(["best", *names, x.runs, *x.best])
        if x.failed:
            writer.writerow(["failed", *names, x.failed, "", "", ""])
        if x.published:
            writer.writerow(["published", *names, "", text(x.published), "", ""])
    for y in report.comparisons:
        names = [text(name) for name in (report.metric, "", y.setting, y.beats)]
        writer.writerow(["probability", *names, "", *y.probability])
    return file.getvalue()


def _json(report: Report) -> str:
    def plain(row: Any) -> dict[str, Any]:
        entries = ((name, x) for name, x in vars(row).items() if name != "curve")
        return {name: x._asdict() if isinstance(x, Estimate) else x for name, x in entries}

    parts = {n: list(map(plain, x)) if isinstance(x, list) else x for n, x in vars(report).items()}
    return json.dumps(parts) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "markdown": _markdown,
    "csv": _csv,
    "latex": _latex,
    "json": _json,
    "marl-eval": lambda report: json.dumps(for_marl_eval(report)) + "\n",
}
