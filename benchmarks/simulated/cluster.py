"""One worker's peak memory and traffic in a step on many GPUs, traced on fake tensors, beside `surefoot check`'s.

python benchmarks/simulated/cluster.py [WORD ...]      the cases whose names have one of the words, or all

It needs a C++ compiler, and no GPU. The trace counts tensors alone, so the estimate is shown without the libraries.
"""

import sys
from functools import partial

from memory_estimate import cells, obstacle, run_preloaded


def main(words):
    from fake_cuda.cases import CLUSTERS
    from fake_cuda.cluster import trace_rank

    calls = {}
    for name, (shape, lengths, workers, settings) in CLUSTERS.items():
        if any(word in name for word in words):
            calls[name] = partial(trace_rank, shape, lengths, workers, **settings)
    print("| Case | Peak, GB | `check` | Ratio | Sent, GB | `check` | Ratio |\n" + "| --- " * 7 + "|")
    for name, result in run_preloaded(calls).items():
        if isinstance(result, Exception):
            raise result
        print(f"| {name} | {cells(result.peak)} | {cells(result.sent)} |")


if __name__ == "__main__":
    if obstacle():
        sys.exit(f"This cannot run here: {obstacle()}.")
    main(sys.argv[1:] or [""])
