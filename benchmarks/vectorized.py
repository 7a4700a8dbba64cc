"""Many seeds of a workload as one program, compiled. Prints JSON.

Usage: python benchmarks/vectorized.py spread --runs 16 --envs 16

The rate is that of all runs together. It leaves out the first batches, in which graphs are traced.
"""

import argparse
import json
import resource
import tempfile
import time

import psutil
from with_tdmarl import config_for
from workloads import parse

from tdmarl.trainers import create_seeds, train_seeds

WARM = 8  # batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--eager", action="store_true")
    work, args = parse(parser)
    config = config_for(work, compile=not args.eager, precision=args.precision)
    start, resident = time.perf_counter(), psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as out:
        create_seeds(config, out, range(args.seed, args.seed + args.runs))
        run, result = next(iter(train_seeds(out).items()))
        if isinstance(result, str):
            raise RuntimeError((run / "output.txt").read_text())
        lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    first, last = lines[WARM], lines[-2]
    seconds = last["seconds"] - first["seconds"]
    result = {
        "env_steps_per_second": args.runs * (last["env_steps"] - first["env_steps"]) / seconds,
        "start_seconds": time.perf_counter() - start - seconds,
        "return": last["return"],
        "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
