"""Compare random programs with NumPy for a range of seeds, and print each difference with its program.

usage: python -m scripts.fuzz FIRST STOP [--sizes N]          (from the root of the checkout)

`TILEWISE_CPU` chooses the vector width, as for any call.
"""

import argparse
import faulthandler
import gc
import os
import sys
import time
from collections import Counter

os.environ["TILEWISE_CACHE_SIZE"] = "0"  # Plans with random tiles must not be found again.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.fuzzing import differential


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--sizes", type=int, default=differential.SIZES_PER_SEED, help="the programs for each seed")
    arguments = parser.parse_args()
    faulthandler.enable()
    gc.set_threshold(50_000, 20, 100)
    counts: Counter[str] = Counter(differences=0)
    for seed in range(arguments.first, arguments.stop):
        if (report := differential.check(seed, counts, arguments.sizes)) is not None:
            counts["differences"] += 1
            print(report, end="\n\n")
        if seed % 10 == 9 or seed + 1 == arguments.stop:
            totals = ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()) if name[0] != "~")
            print(f"seeds {arguments.first} to {seed}, {time.process_time():.0f} s of CPU. {totals}", flush=True)
    for name, count in counts.most_common():
        if name[0] == "~":
            print(f"{count:6} breaks: {name[1:]}")
    return int(counts["differences"] > 0)


if __name__ == "__main__":
    sys.exit(main())
