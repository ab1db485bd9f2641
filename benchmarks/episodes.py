"""Episodes whose tools sleep should take about as long as the slowest of them, also a thousand at once.

python benchmarks/episodes.py [time=64] [time=1024] [peaks=1024]

A tiny random model samples each turn on the native engine, and its tokens are then replaced by a tool call.
"""

import asyncio
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from surefoot.config import load_config
from surefoot.jobs.build import build_components
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World
from surefoot.rollout.runner import RolloutRequest

TURNS = 4
SIBLINGS = 8
END = "<|end|>"
CALL = '<tool_call>{"name": "nap", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL = """
import random, time

def nap():
    seconds = random.uniform(0, 2)
    time.sleep(seconds)
    return f"{seconds:.3f}"
"""


def save_tiny_model(folder: str) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    characters = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    characters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=END, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@contextmanager
def rollouts_with_tool():
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with open(f"{folder}/tool.py", "w") as file:
            file.write(TOOL)
        rows = [{"prompt": "Rest.", "answer": "done"}]
        settings = {"model": folder, "data": rows, "rewards": "exact", "tools": f"{folder}/tool.py:nap"}
        with prepare(load_config(settings | {"device": "cpu"}), World(torch.device("cpu"))) as setup:
            yield setup, build_components(setup)


def play(setup, components, episodes: int, after_first_call=None) -> tuple[float, float]:
    """The seconds that all episodes took, and the most that one of them slept."""
    rollouts = components.rollouts
    tokenizer = setup.inputs.tokenizer
    generate = rollouts.engine.generate

    async def scripted(prompt, params, images):
        calls_made = tokenizer.decode(prompt).count(CALL)
        if calls_made == 1 and after_first_call:
            await after_first_call()
        generation = await generate(prompt, replace(params, max_tokens=16), images)
        text = CALL if calls_made < TURNS else "done"
        tokens = np.array(tokenizer.encode(text + END))
        return replace(generation, tokens=tokens, logprobs=np.zeros(len(tokens)), finish_reason="stop_token")

    prompts = dict.fromkeys(range(episodes // SIBLINGS), setup.inputs.train[0].groups[0])
    with patch.object(rollouts.engine, "generate", scripted):
        start = time.perf_counter()
        groups = rollouts.run(components.policy, RolloutRequest(prompts, SIBLINGS, 1000))
        seconds = time.perf_counter() - start
    slept = []
    for group in groups:
        for trajectory in group.trajectories:
            naps = [float(turn["content"]) for turn in trajectory.turns if turn["role"] == "tool"]
            assert len(naps) == TURNS and trajectory.reward == 1
            slept.append(sum(naps))
    return seconds, max(slept)


def sampling_seconds(setup, components, episodes: int) -> float:
    """The same turns, with each call answered at once and no process."""

    async def answer_at_once(*_):
        return "0.000"

    with patch.object(setup.environments, "_use_tool", answer_at_once):
        return play(setup, components, episodes)[0]


def report_time(setup, components, episodes: int) -> None:
    sampling_seconds(setup, components, SIBLINGS)  # To warm up.
    sampling = sampling_seconds(setup, components, episodes)
    for _ in range(3 if episodes <= 64 else 1):
        seconds, slowest = play(setup, components, episodes)
        print(
            f"{episodes} episodes: {seconds:.2f} s. The slowest sleeps {slowest:.2f} s and sampling takes "
            f"{sampling:.2f} s, so that is {seconds / (slowest + sampling):.2f} times their sum"
        )


def report_peaks(setup, components, episodes: int) -> None:
    """No episode takes its second turn until all have made a call, so that all their processes are alive at once."""
    trainer = psutil.Process()
    barrier = asyncio.Barrier(episodes)
    peaks = {"processes": 0, "descriptors": 0, "bytes": 0}
    finished = threading.Event()

    def measure() -> None:
        children = trainer.children(recursive=True)
        used = 0
        for child in children:
            with suppress(psutil.Error):
                used += child.memory_full_info().pss
        found = {"processes": len(children), "descriptors": trainer.num_fds(), "bytes": used}
        peaks.update({name: max(peaks[name], found[name]) for name in peaks})

    def watch() -> None:
        while not finished.wait(5):
            measure()

    async def meet() -> None:
        if await barrier.wait() == 0:
            measure()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        play(setup, components, episodes, meet)
    finally:
        finished.set()
        watcher.join()
    print(
        f"{episodes} episodes at once: at most {peaks['processes']} child processes with {peaks['bytes'] / 1e9:.2f} GB "
        f"(PSS), and {peaks['descriptors']} descriptors in the trainer. "
        f"{len(trainer.children(recursive=True))} children are left"
    )


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    reports = {"time": report_time, "peaks": report_peaks}
    with rollouts_with_tool() as parts:
        for word in sys.argv[1:] or ("time=64", "time=1024", "peaks=1024"):
            name, _, count = word.partition("=")
            reports[name](*parts, int(count))
