"""`Config`, which holds every setting, and the combinations that it refuses."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from surefoot.config.presets import OFFLINE, PRESETS, Method
from surefoot.config.sections import (
    ONE_OR_MORE,
    Advantage,
    Batch,
    Checkpoint,
    Critic,
    Distill,
    Endpoint,
    Entropy,
    Eval,
    Grading,
    Images,
    Limits,
    Lora,
    Loss,
    Optim,
    Parallel,
    PathText,
    Pretrain,
    Rollout,
    Shaping,
    Turns,
    Vllm,
)
from surefoot.config.specs import Code, CodeList, DataList, Options, RewardList, Section

Logger = Literal["tensorboard", "wandb", "mlflow", "swanlab"]


class Config(Section):
    model: PathText = ""
    """Hub name, folder, PEFT adapter folder, or an earlier run's folder or checkpoint."""
    # pydantic has taken the name that users know.
    overrides: Options = Field(default_factory=dict, alias="model_config")
    """Changes to the model's config, as in `model_config.rope_scaling={rope_type: yarn, factor: 4}`. They are saved
    with the model."""
    resume_from: PathText | None = None
    """A run or checkpoint whose weights, optimizer state and place in the data a new `output` starts with. Without
    `model`, its settings are taken too."""
    algorithm: Literal[*PRESETS] = "grpo"  # type: ignore[valid-type]
    """The method. Those after `kto` are presets of the `advantage`, `loss`, `shaping` and `rollout` settings."""
    algorithm_class: str | None = None
    """`file.py:Name` of your own subclass, in place of the one behind `algorithm`, whose data and presets it keeps."""
    data: DataList = Field(default_factory=list)
    """Files or Hub data sets; `name@2` passes over one twice per epoch."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column holds what, for rows whose shape is not recognised, as in `columns.prompt=q`."""
    prompt: str | None = None
    """The user's turn as a format over the row's columns, as in `{Subject}: {Body}`. Default: the one that was saved
    with the model; empty text is none."""
    system: str | None = None
    """A system message for rows that have none. Default: the one that was saved with the model; empty text is none."""
    add_tokens: Annotated[list[Annotated[str, Field(pattern=r"\S")]], ONE_OR_MORE] = Field(default_factory=list)
    """New special tokens, whose embeddings are trained, also with LoRA."""
    template: str | None = None
    """Text with `{prompt}` and `{response}` that replaces the model's chat template. Other names in braces are filled
    from the row's columns."""
    chat_template_kwargs: Options = Field(default_factory=dict)
    """Passed to the chat template, as in `chat_template_kwargs.enable_thinking=false`. A row's own column wins."""
    date: datetime.date | None = None
    """The date that a chat template prints as today's. Default: the day on which the run began."""
    rewards: RewardList = Field(default_factory=list)
    """Built-in names, `file.py:name` or reward models; `name@0.5` gives a weight."""
    teacher: PathText | None = None
    """What to distil: a model, a run's folder, a vLLM server's URL, or `self` for the student as it is at each step."""
    tools: CodeList = Field(default_factory=list)
    """Functions that the model may call: `file.py:name`, `python` for the sandbox, `mcp:COMMAND` or `mcp:URL`."""
    environment: Code | None = None
    """`file.py:Name` of a class with `reset` and `step`, `gymnasium:ID`, `openenv:URL` or `verifiers:NAME`. It answers
    the turns and gives rewards."""
    agent: Code | None = None
    """Your own program, which calls the model with an OpenAI or Anthropic client: `file.py:name` or `cmd:COMMAND`."""
    output: PathText | None = None
    """The run folder. Default: `runs/<algorithm>`."""
    steps: PositiveInt | None = None
    """Length of the run. Wins over `epochs`, and may pass over the data more than once."""
    epochs: PositiveFloat = 1
    """Passes over the data."""
    seed: NonNegativeInt = 0
    """Fixes the data order, new weights and every draw."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the computation; trained weights are always fp32. `auto` takes bf16 where it is the faster one."""
    workers: PositiveInt | None = None
    """Processes, one per device. Default: every visible GPU, or one on a CPU."""
    cluster: str | None = None
    """A Ray address; without it the workers run on this machine."""
    loggers: Annotated[list[Logger], ONE_OR_MORE] = Field(default_factory=list)
    """Trackers that also get the metrics. Each needs the extra of its name."""
    remote_code: bool = False
    """Run the Python files that come with a model which transformers does not know."""
    revisions: Annotated[list[Annotated[str, Field(pattern=r"^[\w./-]+@\S+$")]], ONE_OR_MORE] = Field(
        default_factory=list
    )
    """Branches, tags or commits on the Hub, as `owner/model@v2` or `datasets/owner/name@v2`. Default: the newest
    commit when the run begins."""
    patience: PositiveInt = 20
    """The run stops after this many steps in a row without an update."""

    limits: Limits = Limits()
    images: Images = Images()
    batch: Batch = Batch()
    rollout: Rollout = Rollout()
    vllm: Vllm = Vllm()
    turns: Turns = Turns()
    endpoint: Endpoint = Endpoint()
    shaping: Shaping = Shaping()
    advantage: Advantage = Advantage()
    loss: Loss = Loss()
    entropy: Entropy = Entropy()
    critic: Critic = Critic()
    distill: Distill = Distill()
    pretrain: Pretrain = Pretrain()
    optim: Optim = Optim()
    lora: Lora = Lora()
    parallel: Parallel = Parallel()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    grading: Grading = Grading()

    @property
    def method(self) -> Method:
        return OFFLINE.get(self.algorithm, Method())

    @property
    def online(self) -> bool:
        """Whether the run samples its own completions."""
        if self.algorithm == "distill":
            return self.distill.sampled > 0
        return self.algorithm not in OFFLINE

    @property
    def has_rewards(self) -> bool:
        """Whether anything may score a completion, and that counts."""
        return bool(self.environment or self.agent or any(reward.weight for reward in self.rewards))

    @property
    def is_teacher_served(self) -> bool:
        return (self.teacher or "").startswith(("http://", "https://"))

    @property
    def distill_by(self) -> str:
        """Whether distillation compares the sampled tokens or whole distributions, with `auto` decided."""
        if self.distill.by != "auto":
            return self.distill.by
        if self.is_teacher_served:
            return "token"
        return "distribution"

    @property
    def is_off_policy(self) -> bool:
        """Whether a step trains on tokens that older weights have drawn."""
        return bool(self.rollout.lag or self.rollout.carry)

    @property
    def importance(self) -> str:
        """`loss.importance`, with `auto` decided."""
        if self.loss.importance != "auto":
            return self.loss.importance
        if self.is_off_policy or self.rollout.precision or self.rollout.engine == "vllm" or self.loss.importance_band:
            return "token"
        return "none"

    @property
    def longest_completion(self) -> int:
        return max([self.rollout.max_tokens, *self.rollout.stages.values()])

    @property
    def planned_completion(self) -> int:
        """The length that a pass is planned for. The rare episode that is longer gets a pass of its own."""
        if self.turns.reply_tokens and (self.tools or self.environment):
            return min(self.longest_completion, 2 * self.turns.reply_tokens + self.turns.observation_tokens)
        return self.longest_completion

    def for_lora(self, lr: float) -> float:
        """Returns a default learning rate, made ten times as high if the run trains an adapter."""
        if self.lora.rank:
            return float(f"{lr * 10:.12g}")
        return lr

    def max_tokens_at(self, step: int) -> int:
        begun = [first for first in self.rollout.stages if first <= step]
        if not begun:
            return self.rollout.max_tokens
        return self.rollout.stages[max(begun)]

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.lora.base_bits and not self.lora.rank:
            raise ValueError("lora.base_bits=4 freezes the model, so nothing would be trained. Add lora.rank=16.")
        is_sharded = self.parallel.shard in ("optimizer", "full") or self.parallel.experts > 1
        if self.lora.base_bits and (is_sharded or self.parallel.offload):
            raise ValueError("A 4-bit base cannot be sharded or offloaded. Set parallel.shard=none.")
        if self.parallel.experts > 1 and (self.parallel.shard == "none" or self.parallel.offload):
            raise ValueError("parallel.experts needs sharded weights on their devices. Set parallel.shard=full alone.")
        if self.parallel.offload and self.parallel.shard == "none":
            raise ValueError("parallel.offload works on sharded weights. Set parallel.shard=full.")
        if self.rollout.refill and not self.rollout.drop_constant:
            raise ValueError("rollout.refill replaces dropped groups. Add rollout.drop_constant=true.")
        for temperature in (self.rollout.temperature, self.eval.temperature):
            if self.rollout.engine == "vllm" and temperature and not 0.01 <= temperature <= 2:
                raise ValueError(f"vLLM samples at temperatures from 0.01 to 2, not {temperature}. Use another engine.")
        if self.rollout.engine == "vllm" and self.lora.base_bits:
            raise ValueError("vLLM would sample from another base than the 4-bit one. Set rollout.engine=native.")
        if self.lora.dropout and self.lora.rank and self.online:
            raise ValueError(
                f"lora.dropout would make the trainer's log-probs differ from the sampler's, which algorithm="
                f"{self.algorithm} compares them with. Remove it."
            )
        if self.rollout.engine != "vllm" and self.vllm != Vllm():
            raise ValueError("The vllm settings would be ignored. Add rollout.engine=vllm.")
        if self.environment and not self.online:
            raise ValueError(
                f"algorithm={self.algorithm} samples nothing for `environment` to answer. Use grpo or ppo."
            )
        if self.agent and not self.online:
            raise ValueError(f"algorithm={self.algorithm} samples nothing for `agent` to ask for. Use grpo or ppo.")
        if self.agent and (self.tools or self.environment):
            raise ValueError("An agent runs its own tools and environment. Remove `tools` and `environment`.")
        by_episode = self.advantage.baseline == "critic" or self.advantage.function or self.advantage.per_reward
        if self.advantage.turn_discount is not None and self.environment and by_episode:
            raise ValueError(
                "advantage.turn_discount works with no critic, advantage.function or advantage.per_reward. Remove it."
            )
        if (band := self.loss.importance_band) and not band[0] < 1 < band[1]:
            raise ValueError(f"loss.importance_band={band} must lie around 1, or it masks a sampler that is right.")
        if self.loss.kl_target and not self.loss.kl:
            raise ValueError("loss.kl_target scales loss.kl, which is 0. Give a starting weight: loss.kl=0.02.")
        if self.template is not None and not 0 <= self.template.find("{prompt}") < self.template.find("{response}"):
            raise ValueError(f"template={self.template!r} must hold {{prompt}} and then {{response}}.")
        return self
