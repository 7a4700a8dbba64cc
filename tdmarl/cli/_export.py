"""Write a run's policy as a program that needs only torch."""

from tdmarl.config import Parser
from tdmarl.runs import export_run


def run(arguments: list[str]) -> int:
    parser = Parser(prog="tdmarl export", description=__doc__)
    parser.add_argument("run", metavar="DIR", help="The run folder, or DIR/best.")
    parser.add_argument("--out", required=True, help="A .pt2 file.")
    parser.add_argument(
        "--sample", type=bool, default=False, help="Draw actions, instead of taking the likeliest."
    )
    options = parser.parse_args(arguments)
    inputs = export_run(options.run, options.out, sample=options.sample)
    print(f"Wrote {options.out}, whose inputs are:")
    for name, entry in inputs.items():
        print(f"  {name}: {entry}")
    return 0
