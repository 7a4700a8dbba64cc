"""The seconds until a compiled run with a GRU and attention has trained on its first batch.

Usage: python benchmarks/cold_start.py [ENV]

Inductor's cache is empty at the start. `throughput.py` gives the same figure for its workloads.
"""

import os
import sys
import tempfile
import time
import warnings

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as out:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        from tdmarl.trainers import Config, train

        warnings.filterwarnings("error", ".*runs eagerly")
        env, start = (*sys.argv[1:], "tdmarl/traffic_junction")[0], time.perf_counter()
        options = {"memory": "gru", "comm": "attention", "frames": 8192, "progress": False}
        train(Config(env=env, compile=True, **options), out)
        print(f"| {env} | {time.perf_counter() - start:.0f} |")
