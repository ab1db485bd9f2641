"""The memory estimate beside the peak that is traced on fake CUDA tensors. It needs a C++ compiler, and no GPU.

python benchmarks/simulated/memory_estimate.py [WORD ...]      the cases whose names have one of the words, or all

The trace counts tensors alone, so the estimate is shown without the libraries. It includes its tenth for gaps.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from fake_cuda.cases import SAMPLING, UPDATES
from fake_cuda.process import obstacle, run_preloaded


def cells(memory):
    return f"{memory.traced / 1e9:.1f} | {memory.estimated / 1e9:.1f} | {memory.ratio:.2f}"


def main(words):
    from fake_cuda.steps import trace_sampling, trace_update

    calls = {}
    for trace, cases in ((trace_update, UPDATES), (trace_sampling, SAMPLING)):
        for name, (shape, lengths, settings) in cases.items():
            if any(word in name for word in words):
                calls[name] = partial(trace, shape, lengths, **settings)
    results = run_preloaded(calls)
    print("| Case | Traced, GB | Estimate, GB | Ratio |\n| --- | --- | --- | --- |")
    for name, result in results.items():
        if isinstance(result, Exception):
            raise result
        if name in UPDATES:
            print(f"| {name}, {result.tokens:,} tokens | {cells(result.peak)} |")
        else:
            print(f"| {name} | {cells(result.peak)} |")
            print(f"| … of which the engine, without its cache | {cells(result.beside_cache)} |")


if __name__ == "__main__":
    if obstacle():
        sys.exit(f"This cannot run here: {obstacle()}.")
    main(sys.argv[1:] or [""])
