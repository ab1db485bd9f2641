"""Tiny random models with a character tokenizer, small data, and ways to look inside a run."""

import json
import os
import random
import string
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from surefoot.config import load_config
from surefoot.config.parse import merge
from surefoot.groups import Example, Group, Trajectory
from surefoot.jobs.build import build_components, build_training_loop
from surefoot.jobs.setup import prepare
from surefoot.parallel.exchange import replicate
from surefoot.parallel.shard import full_tensor
from surefoot.parallel.world import World
from surefoot.rewards.graders import Graders

transformers.utils.logging.disable_progress_bar()

FULL_GRID = pytest.mark.skipif(not os.environ.get("SUREFOOT_TEST_ALL"), reason="`make test-all` runs this")
SPECIALS = ["<pad>", "<s>", "</s>", "<unk>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
CHARACTERS = string.ascii_lowercase + string.digits + ' \n.,:?<>/[]{}"_UAIN'
END = SPECIALS.index("<|end|>")
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ALONE = World(torch.device("cpu"))


def make_tokenizer(template=TEMPLATE, pad="<pad>", adds_bos=False, characters=CHARACTERS):
    """64 tokens: one per character, and `ab`."""
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *characters, "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "extra_special_tokens": SPECIALS[4:]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad, **specials)
    tokenizer.chat_template = template
    return tokenizer


def save_model(folder, family="llama", tokenizer=None, edit=None, classifier=False, **changes):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if family not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    if family == "qwen3":
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    if family in ("qwen3_moe", "qwen3_next"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def favour(token, strength):
    """An `edit` that raises one token's logit everywhere, through a hidden unit that is always large."""

    def edit(model):
        model.get_input_embeddings().weight[:, 0] = 8.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[token, 0] = strength

    return edit


def rows_for(algorithm, count, seed=0):
    rng = random.Random(seed)

    def text(longest):
        return "".join(rng.choices("cdefghij", k=rng.randint(1, longest)))

    if algorithm == "sft":
        return [{"prompt": text(12), "completion": text(20)} for _ in range(count)]
    if algorithm == "kto":
        return [{"prompt": text(12), "completion": text(20), "label": at % 3 > 0} for at in range(count)]
    if algorithm in ("dpo", "reward"):
        return [{"prompt": text(12), "chosen": text(12) + "x", "rejected": text(12) + "y"} for _ in range(count)]
    return [{"prompt": text(12)} for _ in range(count)]


def settings_for(model, algorithm="grpo", rows=7, **changes):
    settings = {"model": model, "algorithm": algorithm, "device": "cpu", "precision": "fp32", "optim.lr": 1e-3}
    if algorithm not in ("sft", "dpo", "reward", "kto"):
        settings |= {"rewards": "toy_rewards:scrambled", "rollout": {"samples": 4, "max_tokens": 12}}
    return merge(merge({"data": rows_for(algorithm, rows)}, settings), changes)


def overfitting(model, output, **changes):
    """The replies are random, so only their letters' frequencies carry over to other rows."""
    settings = {"steps": 200, "optim.lr": 0.03, "lora": {"rank": 4, "dropout": 0.1}, "add_tokens": ["cd"]}
    settings["eval"] = {"data": rows_for("sft", 12, seed=1), "every": 2, "metric": "loss", "patience": 4}
    return settings_for(model, "sft", output=str(output), **settings | changes)


@contextmanager
def sharing_graders():
    """Lets runs with the same stateless rewards share their processes, whose start is much of a tiny run's time."""
    started = {}

    def graders_for(specs, settings, processes):
        names = [spec.name for spec in specs.values() if spec.function is None]
        stateless = [name for name in names if name in ("math", "exact", "format") or name.startswith("toy_rewards:")]
        if len(stateless) < len(specs):
            return Graders(specs, settings, processes)
        key = repr((specs, settings, processes))
        if key not in started:
            started[key] = stack.enter_context(Graders(specs, settings, processes))
        return nullcontext(started[key])

    with ExitStack() as stack, mock.patch("surefoot.jobs.setup.Graders", graders_for):
        yield


@contextmanager
def trainer_for(model, algorithm="grpo", world=ALONE, **changes):
    """The training loop, with the parts that tests look at close to hand."""
    with prepare(load_config(settings_for(model, algorithm, **changes)), world) as setup:
        components = build_components(setup)
        loop = build_training_loop(setup, components)
        loop.inputs = setup.inputs
        loop.policy = components.policy
        loop.rollouts = components.rollouts
        yield loop


def take_step(trainer, step=1):
    """(metrics, sampled groups in full, the gradients of the step's last update by name, before clipping)."""
    gradients = {}

    def keep_gradients(role, optimizer, *arguments):
        for name, weight in optimizer.weights.items():
            gradients[f"{role}/{name}"] = full_tensor(weight.grad).clone()
        type(optimizer).step(optimizer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for role, optimizer in trainer.learner.optimizers.items():
            patch.setattr(optimizer, "step", partial(keep_gradients, role, optimizer))
        metrics, groups = trainer.step(step)
    return metrics, replicate(trainer.learner.world, groups), gradients


def column(trainer, groups, model=None):
    """The policy's log-probs, or another model's scores, by (group, sibling)."""
    scored = trainer.learner.runner.add_column(groups, "scores", model or trainer.policy)
    return {
        (index, sibling): trajectory.columns["scores"]
        for index, group in enumerate(scored)
        for sibling, trajectory in enumerate(group.trajectories)
    }


def first_input(trainer, groups, paired=False):
    """The first forward pass of the policy's plan for these groups."""
    schedule = trainer.learner.runner.schedule(groups, trainer.policy.is_packed, paired)
    return next(schedule.batches()).inputs[0]


def sequences_of(group):
    """Each root-to-leaf sequence after the prompt, as (tokens, loss mask). A token counts in the first that has it."""
    for trajectory in group.trajectories:
        loss_mask = trajectory.loss_mask.copy()
        for path in sorted(trajectory.paths(), key=max):
            yield trajectory.tokens[path].tolist(), loss_mask[path].tolist()
            loss_mask[path] = False


def tokens_of(groups):
    return [[completion.tokens.tolist() for completion in group.trajectories] for group in groups]


def assert_same_tensors(got, expected, tolerance=1e-4):
    """Relative to the largest entry of all, since some gradients are exactly zero but for rounding."""
    assert expected and got.keys() == expected.keys()
    scale = max(tensor.abs().max() for tensor in expected.values())
    assert scale > 0
    for name, tensor in expected.items():
        assert (got[name] - tensor).abs().max() <= tolerance * scale, name


def load_plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_logprobs(model, groups, temperature=1.0):
    """Per completion, the log-probs of its trained tokens, from one padded batch through transformers."""
    pairs = [(group.prompt.tolist(), each) for group in groups for each in group.trajectories]
    rows = [prompt + each.tokens.tolist() for prompt, each in pairs]
    width = max(map(len, rows))
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
    logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1] / temperature
    chosen = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [chosen[row, len(prompt) - 1 + np.flatnonzero(each.loss_mask)] for row, (prompt, each) in enumerate(pairs)]


def plain_gradients(model):
    weights = model.named_parameters()
    return {f"policy/lm.{name}": torch.zeros_like(each) if each.grad is None else each.grad for name, each in weights}


def group_of(prompt, *completions, rewards=None):
    def completion(tokens, reward):
        zeros = {"sampler": np.zeros(len(tokens), np.float32)}
        return Trajectory(np.array(tokens), np.ones(len(tokens), bool), reward=reward, columns=zeros)

    rewards = rewards or [0.0] * len(completions)
    return Group(Example(""), np.array(prompt), tuple(map(completion, completions, rewards)))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def without_times(metrics):
    return [{key: value for key, value in line.items() if not key.startswith("seconds")} for line in metrics]


def portable(metrics):
    """What no plan changes. How many tokens are computed depends on which sequences meet in a pass or a cache."""
    counts = ("tokens_computed", "tokens_prefilled", "decode_passes")
    return [{key: value for key, value in line.items() if key not in counts} for line in without_times(metrics)]


def assert_same_metrics(got, expected):
    for line, wanted in zip(portable(got), portable(expected), strict=True):
        assert_close_metrics(line, wanted, rel=1e-3)


def assert_close_metrics(line, wanted, rel):
    assert line.keys() == wanted.keys()
    for name, value in wanted.items():
        if isinstance(value, int | float):
            value = pytest.approx(value, rel=rel, abs=1e-5)
        assert line[name] == value, name
