"""Draw learning curves across runs, or who attends to whom."""

from tdmarl._utils import Count
from tdmarl.analysis import plot_attention, plot_curves
from tdmarl.config import Parser
from tdmarl.errors import UsageError, chosen

_AXES = "env_steps", "agent_steps", "seconds"


def run(arguments: list[str]) -> int:
    parser = Parser(prog="tdmarl plot", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="DIR", help="Runs, folders of seeds, or sweeps.")
    parser.add_argument("--out", required=True, help="A .png, .svg or .pdf file.")
    parser.add_argument("--x", default="env_steps", help=f"One of {', '.join(_AXES)}.")
    parser.add_argument(
        "--y", help="A metric, such as eval_return. By default the learner's return in training."
    )
    parser.add_argument(
        "--attention", type=bool, default=False, help="Draw one run's attention instead."
    )
    parser.add_argument("--episodes", type=Count, default=32, help="How many to average it over.")
    options = parser.parse_args(arguments)

    if not options.attention:
        plot_curves(options.runs, options.out, x=chosen("x", options.x, _AXES), y=options.y)
    elif len(options.runs) == 1:
        plot_attention(options.runs[0], options.out, options.episodes)
    else:
        raise UsageError("attention is drawn for one run; give one folder")
    print(f"Wrote {options.out}")
    return 0
