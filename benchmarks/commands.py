"""Times what users wait for besides steps: each command from start to end, and `serve` under 1 and 64 clients.

python benchmarks/commands.py GSM8K_FOLDER [MODEL ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from workloads import MODEL

SUREFOOT = [sys.executable, "-m", "surefoot"]
ROWS = 64
TOKENS = 64


def seconds(command: str, folder: str) -> float:
    began = time.perf_counter()
    subprocess.run([*SUREFOOT, *command.split()], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began


def served_rates(model: str, questions: list[str]) -> dict[str, float]:
    rates = {}
    with subprocess.Popen([*SUREFOOT, "serve", model, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url, key = (server.stdout.readline().split()[-1] for _ in range(2))
            client = openai.OpenAI(base_url=url, api_key=key)

            def ask(question: str) -> int:
                messages = [{"role": "user", "content": question}]
                reply = client.chat.completions.create(model="any", messages=messages, max_tokens=TOKENS)
                return reply.usage.completion_tokens

            ask("Hello")
            for clients, asked in ((1, questions[:4]), (ROWS, questions[-ROWS:])):
                began = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    tokens = sum(pool.map(ask, asked))
                rates[f"serve to {clients}"] = tokens / (time.perf_counter() - began)
        finally:
            server.terminate()
    return rates


def measure(gsm8k: Path, model: str) -> None:
    lines = (gsm8k / "train.jsonl").read_text().splitlines(keepends=True)
    job = f"model={model} data=rows.jsonl rewards=math rollout.max_tokens={TOKENS}"
    commands = {
        "check": f"check {job}",
        "eval": f"eval {job}",
        "train": f"train algorithm=sft model={model} data=rows.jsonl batch.prompts=1 steps=1 output=run",
        "export": "export run --to exported",
        "report": "report run",
    }
    print(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(lines[:ROWS]))
        for name, command in commands.items():
            print(f"  {name}: {seconds(command, folder):.1f} s", flush=True)
    for name, rate in served_rates(model, [json.loads(line)["question"] for line in lines[: 2 * ROWS]]).items():
        print(f"  {name}: {rate:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    for model in sys.argv[2:] or [MODEL]:
        measure(Path(sys.argv[1]), model)
