"""For each setting: a value, what else it needs to matter, and where its effect shows. A new setting needs an entry."""

from dataclasses import dataclass, field
from typing import Any

from tiny import rows_for

PLUGINS = '''
def ranks(rewards):
    return rewards.argsort().argsort() - 1.0


def squared(logprobs, advantages):
    return logprobs**2 * advantages


def add(a: int) -> int:
    """Adds."""
    return a
'''
OWN_CLASS = """
from dataclasses import replace

from surefoot.algorithms import choose_algorithm, Algorithm


class Reversed(Algorithm):
    def __new__(cls, config):
        usual = choose_algorithm(config.model_copy(update={"algorithm_class": None}))
        terms = usual.terms
        usual.terms = lambda groups, step: [replace(term, weight=-term.weight) for term in terms(groups, step)]
        return usual
"""


@dataclass(frozen=True)
class Case:
    """Text in angle brackets stands for a file or for rows that the test makes."""

    value: Any
    needs: dict[str, Any] = field(default_factory=dict)
    """Settings without which it is inert, so that alone it must be refused or warned of."""
    shows_with: dict[str, Any] = field(default_factory=dict)
    """Settings under which a tiny run shows its effect."""
    seen_in: str = "weights"
    """`weights`, `evaluations`, `files`, `passes`, `error`, or the function that it must reach."""
    argument: Any = None
    """Picks from that function's arguments."""


SEVERAL_UPDATES = {"batch.epochs": 3}
CRITIC = {"advantage.baseline": "critic"}
KL = {"loss.kl": 0.5}
HELD_OUT = {"eval.data": "<held-out>"}
LORA = {"lora.rank": 2}
TURNS = {"environment": "toy_rewards:Nagging"}
LONG = {"rollout.max_tokens": 40, "model": "<terse>"}
IMAGES = {"model": "<vision>", "data": "<images>"}
VLLM = {"rollout.engine": "vllm"}
TEACHER = {"teacher": "<experts>"}
LOW_ENTROPY = {"entropy.target": 9.0}


def reaching(value, function, argument, **rest):
    return Case(value, seen_in=f"surefoot.{function}", argument=argument, **rest)


def in_vllm_command(value):
    return reaching(value, "sampling.vllm.engine.ServerProcess", lambda command, *_: command, needs=VLLM)


def in_placement(value, **rest):
    def placement(spec, placement, *_):
        return placement.shard, placement.offload

    return reaching(value, "jobs.build.ModelLoader", placement, **rest)


def in_pool(value, module, argument, **rest):
    return reaching(value, f"{module}.ProcessPool", argument, **rest)


def in_endpoint(value):
    agent = {"agent": "toy_agents:asks_once"}
    return reaching(value, "rollout.server.listening.listen", lambda endpoint: endpoint, needs=agent)


def in_sessions(value, argument):
    return reaching(value, "rollout.environment_pool.SessionPool", argument, needs=TURNS)


CASES = {
    "model": Case("<experts>"),
    "model_config": Case({"rope_theta": 5.0}),
    "resume_from": Case("<first step>", shows_with={"optim.lr": 0.02}),
    "algorithm": Case("<another algorithm>"),
    "algorithm_class": Case("<own class>"),
    "data": Case("<held-out>"),
    "columns": Case({"prompt": "topic"}),
    "prompt": Case("{topic}"),
    "system": Case("cd"),
    "add_tokens": Case(["<new>"]),
    "template": Case("{prompt}:{response}"),
    "chat_template_kwargs": Case({"mood": "glad"}, shows_with={"model": "<talkative>"}),
    "date": Case("2001-02-03", shows_with={"model": "<talkative>"}),
    "rewards": Case("toy_rewards:share_of_a"),
    "teacher": Case("<terse>"),
    "tools": Case("<plugins>:add", shows_with={"model": "<talkative>"}),
    "environment": Case("toy_rewards:Nagging"),
    "agent": Case("toy_agents:asks_once"),
    "output": reaching("elsewhere", "runs.writer.RunWriter.claim", lambda writer: writer.path.name),
    "steps": Case(1),
    "epochs": Case(0.5),
    "seed": Case(1),
    "device": Case("cuda", seen_in="error"),
    "precision": Case("bf16"),
    "workers": reaching(3, "launch.local.run_locally", lambda job, count, stop: count),
    "cluster": Case("nowhere", seen_in="error"),
    "loggers": reaching(["wandb"], "reporting.loggers.Loggers.start", lambda loggers, names, *_: names),
    "remote_code": Case(
        True, seen_in="transformers.AutoConfig.from_pretrained", argument=lambda *_, **named: named["trust_remote_code"]
    ),
    "revisions": reaching(
        [f"owner/tiny@{'0' * 40}"],
        "jobs.revisions._commit_of",
        lambda repository, revision: revision,
        shows_with={"model": "owner/tiny"},
    ),
    "patience": Case(1, shows_with={"rewards": "toy_rewards:constant"}, seen_in="error"),
    "limits.prompt_tokens": Case(11, shows_with={"limits.skipped": 0.9}),
    "limits.tokens": Case(18, shows_with={"limits.skipped": 0.9}),
    "limits.skipped": Case(0.9, shows_with={"limits.prompt_tokens": 11}, seen_in="error"),
    "images.resize_to": Case(64, IMAGES),
    "images.max_pixels": Case(10, IMAGES, seen_in="error"),
    "images.processor": Case({"do_normalize": False}, IMAGES),
    "images.urls": reaching(
        True, "data.images.http_client", lambda *_, **__: "asked", needs=IMAGES, shows_with={"data": "<links>"}
    ),
    "images.train_tower": Case(True, IMAGES),
    "batch.prompts": Case(3),
    "batch.tokens": Case(46, shows_with={"batch.prompts": 4}, seen_in="passes"),
    "batch.updates": Case(2),
    "batch.epochs": Case(2),
    "batch.shuffle": Case(False),
    "batch.recompute": Case(True, seen_in="passes"),
    "rollout.samples": Case(5),
    "rollout.max_tokens": Case(3),
    "rollout.stages": Case({2: 3}),
    "rollout.temperature": Case(0.5),
    "rollout.top_p": Case(0.5),
    "rollout.top_k": Case(3),
    "rollout.stop": Case(["c", "d", "e", "f"]),
    "rollout.speculate": reaching(3, "jobs.build.NativeEngine", lambda rules, limits, speculate: speculate),
    "rollout.replay_experts": Case(True, shows_with={"model": "<experts>", "optim.lr": 0.03} | SEVERAL_UPDATES),
    "rollout.engine": Case("transformers", seen_in="passes"),
    "rollout.precision": Case("int8"),
    "rollout.lag": Case(1),
    "rollout.carry": Case(5),
    "rollout.cache_gb": Case(1e-9, seen_in="passes"),
    "rollout.drop_constant": Case(True, shows_with={"rewards": "toy_rewards:scrambled_if_marked"}),
    "rollout.refill": Case(4, {"rollout.drop_constant": True}, {"rewards": "toy_rewards:scrambled_if_marked"}),
    "rollout.mask_truncated": Case(True),
    "vllm.python": in_vllm_command("/envs/vllm/bin/python"),
    "vllm.urls": reaching(
        ["http://127.0.0.1:9"], "sampling.vllm.engine.Client", lambda url, *_: url == "http://127.0.0.1:9", needs=VLLM
    ),
    "vllm.tensor_parallel": in_vllm_command(2),
    "vllm.gpus_per_worker": in_vllm_command(1),
    "vllm.memory": in_vllm_command(0.5),
    "vllm.options": in_vllm_command(["--enforce-eager"]),
    "turns.most": Case(1, TURNS, LONG),
    "turns.timeout": in_sessions(7, lambda worker, concurrency, cores, timeout, *_: timeout),
    "turns.concurrency": in_sessions(7, lambda worker, concurrency, *_: concurrency),
    "turns.observation_tokens": Case(1, TURNS, LONG),
    "turns.reply_tokens": Case(1, TURNS, LONG),
    "turns.env": in_sessions(["NAME"], lambda worker, *_: worker.variables),
    "endpoint.host": in_endpoint("127.0.0.2"),
    "endpoint.url": in_endpoint("http://localhost"),
    "shaping.baseline": Case(0.5, {"shaping.clip": 0.3}),
    "shaping.clip": Case(0.3),
    "shaping.unfinished": Case(1.0),
    "shaping.overlong": Case(0.9),
    "advantage.baseline": Case("none"),
    "advantage.scale": Case("none"),
    "advantage.per_reward": Case(True, shows_with={"rewards": ["toy_rewards:scrambled", "toy_rewards:ends@9"]}),
    "advantage.step_std": Case("rewards"),
    "advantage.whiten": Case(True),
    "advantage.turn_discount": Case(0.5, needs=TURNS, shows_with=LONG),
    "advantage.gamma": Case(0.5),
    "advantage.lam": Case(0.5, CRITIC),
    "advantage.function": Case("<plugins>:ranks"),
    "loss.surrogate": Case("cispo", shows_with=SEVERAL_UPDATES),
    "loss.ratio": Case("sequence", shows_with=SEVERAL_UPDATES),
    "loss.clip_low": Case(0.9, SEVERAL_UPDATES),
    "loss.clip_high": Case(0.01, SEVERAL_UPDATES),
    "loss.average": Case("sequence_means"),
    "loss.function": Case("<plugins>:squared"),
    "loss.importance": Case("none", shows_with={"rollout.lag": 1}),
    "loss.importance_cap": Case(1.01, {"rollout.lag": 1}),
    "loss.importance_band": Case([0.99, 1.01], shows_with={"rollout.lag": 1}),
    "loss.kl": Case(0.5),
    "loss.kl_in": Case("reward", KL),
    "loss.kl_by_ratio": Case(True, KL),
    "loss.kl_target": Case(0.01, KL, {"batch.prompts": 1, "rollout.samples": 32}),
    "loss.kl_horizon": Case(4, KL | {"loss.kl_target": 0.01}),
    "loss.stop_kl": Case(1e-9, SEVERAL_UPDATES),
    "loss.router": Case(0.5, shows_with={"model": "<experts>"}),
    "loss.tokens": Case("all"),
    "loss.preference": Case("ipo"),
    "loss.beta": Case(2.0),
    "loss.unwanted_weight": Case(3.0),
    "loss.margin": Case(2.0),
    "entropy.weight": Case(0.5),
    "entropy.target": Case(9.0, shows_with={"loss.kl": 0.5, "entropy.weight": 0.5}),
    "entropy.delta": Case(0.4, LOW_ENTROPY, {"entropy.max_weight": 1.0}),
    "entropy.min_weight": Case(0.4, LOW_ENTROPY, {"entropy.max_weight": 1.0}),
    "entropy.max_weight": Case(1.0, LOW_ENTROPY, {"entropy.delta": 0.4}),
    "critic.lr": Case(0.1, CRITIC),
    "critic.warmup": Case(1, CRITIC),
    "critic.clip": Case(1e-4, CRITIC | SEVERAL_UPDATES),
    "distill.by": Case("token", TEACHER),
    "distill.divergence": Case("forward", TEACHER),
    "distill.sampled": Case(0.5, TEACHER, {"data": rows_for("sft", 4)}),
    "distill.hint": Case("topic", TEACHER),
    "distill.weight": Case(0.01, TEACHER),
    "pretrain.data": Case(rows_for("sft", 2)),
    "pretrain.weight": Case(0.1, {"pretrain.data": rows_for("sft", 2)}),
    "optim.name": Case("adafactor"),
    "optim.lr": Case(0.02),
    "optim.target_kl": Case(1e-4, needs={"optim.lr": "auto"}),
    "optim.betas": Case((0.5, 0.5)),
    "optim.eps": Case(0.1),
    "optim.weight_decay": Case(0.5),
    "optim.no_decay": Case(["norm"], {"optim.weight_decay": 0.5}),
    "optim.clip": Case(1e-9),
    "optim.warmup": Case(2),
    "optim.warmup_from_zero": Case(True, {"optim.warmup": 2}),
    "optim.schedule": Case("linear"),
    "optim.ema": Case(0.5, seen_in="files"),
    "lora.rank": Case(2),
    "lora.alpha": Case(32, LORA),
    "lora.targets": Case(["q_proj"], LORA),
    "lora.modules_to_save": Case(["norm"], LORA),
    "lora.dropout": Case(0.5, LORA),
    "lora.base_bits": reaching(
        4, "models.loader.load_weights", lambda *_, **named: bool(named["four_bit"]), needs=LORA
    ),
    "parallel.shard": in_placement("optimizer", shows_with={"parallel.offload": True}),
    "parallel.sequence": reaching(
        2, "launch.worker.World.of_process_group", lambda device, size, timeout: size, shows_with={"workers": 2}
    ),
    "parallel.experts": reaching(2, "jobs.build.check_expert_parallelism", lambda backbone, asked, given: asked),
    "parallel.offload": in_placement(True),
    "parallel.timeout": reaching(
        7, "launch.worker.World.of_process_group", lambda device, size, timeout: timeout, shows_with={"workers": 2}
    ),
    "parallel.restarts": reaching(
        7, "launch.local.with_restarts", lambda attempt, restarts, stop: restarts, shows_with={"workers": 2}
    ),
    "checkpoint.every": Case(1, seen_in="files"),
    "checkpoint.minutes": Case(1e-9, seen_in="files"),
    "checkpoint.keep": Case(1, shows_with={"checkpoint.every": 1}, seen_in="files"),
    "eval.data": Case("<held-out>", seen_in="evaluations"),
    "eval.holdout": Case(1, seen_in="evaluations"),
    "eval.every": Case(1, HELD_OUT, seen_in="evaluations"),
    "eval.metric": Case("no such figure", HELD_OUT, seen_in="error"),
    "eval.patience": Case(1, HELD_OUT | {"eval.every": 1}, {"optim.lr": 1e-12, "steps": 3}, seen_in="evaluations"),
    "eval.rows": Case(1, HELD_OUT, seen_in="evaluations"),
    "eval.samples": Case(2, HELD_OUT, seen_in="evaluations"),
    "eval.temperature": Case(1.0, HELD_OUT, seen_in="evaluations"),
    "eval.max_tokens": Case(1, HELD_OUT, {"eval.temperature": 1.0}, seen_in="evaluations"),
    "eval.filter_to": Case("kept.jsonl", seen_in="files"),
    "grading.workers": in_pool(3, "rewards.graders", lambda worker, processes, *_: processes),
    "grading.timeout": in_pool(7, "rewards.graders", lambda worker, processes, timeout, *_: timeout),
    "grading.memory_gb": in_pool(7, "rewards.graders", lambda worker, processes, timeout, memory_gb: memory_gb),
}
