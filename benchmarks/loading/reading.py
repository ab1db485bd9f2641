"""Time and peak memory of loading short rows.

python benchmarks/loading/reading.py ROWS [jsonl|chat|json|csv|parquet]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from surefoot.config import DataSpec
from surefoot.data import load_data, write_rows


def write_sample(folder: Path, count: int, kind: str) -> Path:
    pairs = ((f"What is {number} plus {number + 1}?", f"It is {2 * number + 1}.") for number in range(count))
    rows = ({"prompt": prompt, "completion": reply} for prompt, reply in pairs)
    path = folder / f"rows.{'jsonl' if kind == 'chat' else kind}"
    if kind == "chat":
        turns = ([{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in pairs)
        write_rows(path, ({"messages": messages} for messages in turns))
    elif kind == "json":
        path.write_text("[" + ",".join(map(json.dumps, rows)) + "]")
    elif kind == "csv":
        path.write_text("prompt,completion\n" + "".join(f"{prompt},{reply}\n" for prompt, reply in pairs))
    elif kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    else:
        write_rows(path, rows)
    return path


def main(count: int, kind: str = "jsonl") -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = write_sample(Path(folder), count, kind)
        start = time.process_time()
        dataset = load_data(DataSpec(name=str(path)), "demonstrations", {}, 0)
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"rows": len(dataset.examples), "cpu_seconds": round(seconds, 1), "peak_gb": round(peak / 1e9, 2)}
    print(json.dumps({"kind": kind, **figures}))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
