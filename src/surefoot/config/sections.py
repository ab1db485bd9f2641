"""The settings with a dot in their name. The docstrings here are the source of docs/settings.md."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
)

from surefoot.config.specs import DataList, Options, Section


def _path_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _text_as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value


def _minus_one_as_zero(value: Any) -> Any:
    """Reads -1, which vLLM and verl write for no limit, as 0."""
    if value in (-1, "-1"):
        return 0
    return value


def _count_or_share(value: float) -> float:
    if 0 < value < 1:
        return value
    if value != int(value):
        raise ValueError("expected a whole number, or a share below 1")
    return int(value)


def _rate_or_auto(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validates a learning rate, with one message in place of one for each of its two types."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected a finite number that is not negative, or auto") from None


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return text


PathText = Annotated[str, BeforeValidator(_path_as_text)]
ONE_OR_MORE = BeforeValidator(_text_as_list)
Names = Annotated[list[str], ONE_OR_MORE]
Share = Annotated[float, Field(ge=0, le=1)]


class Limits(Section):
    prompt_tokens: PositiveInt | None = None
    """Rows with a longer prompt are skipped."""
    tokens: PositiveInt | None = None
    """Longest prompt plus supplied reply; replies are cut to fit. Default: the model's context length."""
    skipped: Share = 0.1
    """The run stops if a larger share of a data set's rows is skipped."""


class Images(Section):
    resize_to: PositiveInt = 2**20
    """Larger images are scaled down to this many pixels before the model's processor sees them."""
    max_pixels: PositiveInt = 100_000_000
    """Rows with a larger image are skipped, without decoding it."""
    processor: Options = Field(default_factory=dict)
    """Options of the model's image processor, such as `do_image_splitting: false`."""
    urls: bool = False
    """Fetch images that rows give as http or https URLs."""
    train_tower: bool = False
    """Also train the image encoder and its projection."""


class Batch(Section):
    prompts: PositiveInt = 8
    """Prompts (rows) per step, over all workers."""
    tokens: PositiveInt | None = None
    """Most tokens in one forward pass on one worker. Changes memory and speed, never the result. Default: on a
    CPU 1,280 to 3,072 by its memory, on a GPU what its free memory holds, or the longest sequence if more."""
    updates: PositiveInt = 1
    """Mini-batches that a step's prompts are divided into, with one optimizer update each."""
    epochs: PositiveInt = 1
    """Passes over a step's mini-batches."""
    shuffle: bool = True
    """Take the rows in a new seeded order in each epoch."""
    recompute: bool = False
    """Activation checkpointing: much less memory for a third more compute."""


def _host_and_port(url: str) -> str:
    url = url.replace(":{port}", "")
    parts = urlsplit(url)
    if parts.scheme != "http" or not parts.hostname or parts.port == 0 or parts.path.rstrip("/") not in ("", "/v1"):
        raise ValueError("give it as http://HOST or http://HOST:PORT")
    return url


class Rollout(Section):
    samples: PositiveInt = 8
    """Completions per prompt."""
    max_tokens: PositiveInt = 256
    """Length limit of a completion. With tools or an environment, the default holds all turns and observations."""
    stages: dict[PositiveInt, PositiveInt] = Field(default_factory=dict)
    """Later length limits, as `{first step: max_tokens}`."""
    temperature: PositiveFloat = 1.0
    """Used by both the sampler and the trainer."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the fewest likeliest tokens that hold this share of the probability. The trainer normalises over
    the same tokens."""
    top_k: Annotated[int, Field(ge=0), BeforeValidator(_minus_one_as_zero)] = 0
    """Sample from this many of the likeliest tokens, before `top_p` is applied. 0 or -1 keeps all."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], ONE_OR_MORE] = Field(default_factory=list)
    """Strings that end a completion, or a turn. The string stays in the text, and is trained."""
    speculate: Annotated[int, Field(ge=0, le=64)] | None = None
    """Most tokens that the native engine drafts per sequence and pass; 0 is off. Changes speed, never the samples.
    Default: 8 on a CPU in fp32, and otherwise 0."""
    replay_experts: bool | None = None
    """Train each sampled token with the experts that the sampler chose for it. Default: on for a mixture of experts in
    bf16 on the native engine."""
    engine: Literal["auto", "native", "transformers", "vllm"] = "auto"
    """`auto` takes the native sampler when the model passes the probe, and otherwise `transformers`."""
    precision: Literal["int8", "fp8"] | None = None
    """The native engine's weights and cache in 8 bits: `int8` on a CPU, `fp8` on a GPU. It turns importance weights on.
    Evaluations do not use it. Default: the trainer's precision."""
    lag: NonNegativeInt = 0
    """How many steps old the weights are that sample a step. From 1, sampling overlaps the update before it."""
    carry: NonNegativeInt = 0
    """Most tokens that a reply draws in one step, with the turns before it. The rest is drawn in later steps, and a
    step trains the groups that have ended. 0 is off."""
    cache_gb: PositiveFloat | None = None
    """Memory for the sampler's keys and values on one worker. Default: 1 on a CPU, and by the plan on a GPU."""
    drop_constant: bool = False
    """Leave groups whose rewards are all equal out of the step, and out of the count that the loss is divided by."""
    refill: NonNegativeInt = 0
    """Most extra rounds of sampling that replace dropped groups."""
    mask_truncated: bool | Literal["counted"] = False
    """Completions that hit the length limit carry no loss. With `counted`, the loss is still divided by them."""


class Vllm(Section):
    python: PathText | None = None
    """The Python of the environment that has vLLM. Default: this one."""
    urls: Names = Field(default_factory=list)
    """Servers that are already running, in place of our own."""
    tensor_parallel: PositiveInt = 1
    """GPUs per server."""
    gpus_per_worker: NonNegativeInt = 0
    """GPUs that vLLM has to itself, per training worker. With 0 it shares theirs, and sleeps during updates."""
    memory: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM's share of each GPU's memory. Default: what the plan leaves it of a shared one, and 0.9 of its own."""
    options: Names = Field(default_factory=list)
    """More words for vLLM's command line, such as `--enforce-eager`."""


class Endpoint(Section):
    host: Annotated[str, Field(pattern=r"^([\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*)$")] = "127.0.0.1"
    """The address on which the agents' endpoint listens. `0.0.0.0` lets containers and other machines reach it."""
    url: Annotated[str, AfterValidator(_host_and_port)] | None = None
    """The address that agents are told, such as `http://host.docker.internal`. With a port, each worker takes the first
    free one from there on. Default: `endpoint.host` and any free port."""


class Turns(Section):
    most: PositiveInt = 8
    """The model's turns in one completion. `rollout.max_tokens` bounds them and all observations together. For an
    agent, its calls, each of which has that limit."""
    timeout: PositiveFloat = 30
    """Seconds that one tool call or environment step may take, or an agent between two of its calls."""
    concurrency: PositiveInt = 1024
    """Most episodes per worker whose tools, environment or agent are alive at once. The others wait their turn."""
    observation_tokens: PositiveInt = 512
    """A longer observation loses its middle."""
    reply_tokens: PositiveInt | None = None
    """Length limit of each of the model's turns. Default: 256, unless `rollout.max_tokens` is given."""
    env: Annotated[list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]], ONE_OR_MORE] = Field(default_factory=list)
    """Names of the environment variables that a command agent or an MCP command gets besides a plain few."""


class Shaping(Section):
    baseline: float = 0.0
    """Subtracted from every reward."""
    clip: PositiveFloat | None = None
    """Rewards are then clipped to plus or minus this."""
    unfinished: NonNegativeFloat = 0.0
    """Penalty for a completion that did not end."""
    overlong: Share = 0.0
    """Over this last share of the length limit, a penalty grows from 0 to 1."""


class Advantage(Section):
    baseline: Literal["mean", "others", "critic", "none"] = "mean"
    """What a reward is compared with: its group's mean, its siblings' mean, a learned value, or nothing."""
    scale: Literal["std", "none"] = "std"
    """Whether to divide by the group's sample standard deviation."""
    per_reward: bool = False
    """Apply `baseline` and `scale` to each reward by itself, and then add them up with their weights."""
    step_std: Literal["none", "rewards", "advantages"] = "none"
    """Then divide by the sample standard deviation of all of the step's rewards, or of its completions' advantages."""
    whiten: bool = False
    """Bring the step's per-token advantages to mean 0 and variance 1."""
    turn_discount: Share | None = None
    """Credit each turn with the environment's reward for it, plus this times the next turn's return. Unset, an episode
    has one advantage."""
    gamma: Share = 1.0
    """Discount per token."""
    lam: Share = 0.95
    """GAE's lambda, used with a critic."""
    function: str | None = None
    """`file.py:name` of a function from one group's rewards to its advantages; replaces `baseline` and `scale`."""


class Loss(Section):
    surrogate: Literal["clip", "cispo", "dppo"] = "clip"
    """PPO's clipped objective, CISPO's capped importance weight, or DPPO's mask on how far a probability has moved."""
    ratio: Literal["token", "sequence"] = "token"
    """Importance ratio per token, or its geometric mean over the completion."""
    clip_low: Share = 0.2
    """The ratio is clipped below at 1 minus this. For DPPO, how far a probability may fall."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 plus this. For DPPO, how far a probability may rise."""
    average: Literal["tokens", "sequence_means", "sequences", "limit"] = "tokens"
    """Divide by all tokens; by each completion's length and then by completions; by completions; or by completions
    times the length limit."""
    function: str | None = None
    """`file.py:name` of a per-token loss; replaces `surrogate`."""
    importance: Literal["auto", "token", "sequence", "none"] = "auto"
    """Weights each token, or each completion, by the trainer's probability over the sampler's. `auto` is `token` with
    vLLM, a lag, carry, 8 bits or a band, and otherwise `none`."""
    importance_cap: PositiveFloat = 2.0
    """Those weights are cut off at this."""
    importance_band: Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=2)] | None = None
    """In place of the cap, a weight outside this band becomes 0, as in `[0.5,2]`."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the policy as the run began."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Add the k3 estimate to the loss, or subtract the log-ratio from each token's reward."""
    kl_by_ratio: bool = False
    """Multiply the loss's KL term by each token's importance ratio, so that its gradient is that of the KL itself."""
    kl_target: PositiveFloat | None = None
    """Adapt the KL weight towards this KL per completion."""
    kl_horizon: PositiveInt = 10_000
    """Completions over which the adaptive KL weight changes by about a fifth."""
    stop_kl: PositiveFloat | None = None
    """End a step's updates once the KL per token from the policy that sampled passes this."""
    router: NonNegativeFloat | None = None
    """Weight of the load-balancing loss of a mixture of experts. Default: the model's `router_aux_loss_coef` for SFT
    and DPO, and otherwise 0. A resumed run keeps its value."""
    tokens: Literal["replies", "conversations", "all"] = "replies"
    """What SFT trains: the assistant's turns; as in TRL, every token of a row that is one conversation, and every token
    after a separate prompt; or every token of every row. DPO and KTO score the same tokens. With the last two,
    a reward model also reads an end token after a `template`."""
    preference: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The loss of `algorithm=dpo`."""
    beta: PositiveFloat = 0.1
    """Scale of the log-ratios in DPO and KTO. For ORPO, the weight of its odds ratio."""
    unwanted_weight: PositiveFloat = 1.0
    """KTO's weight of an unwanted reply, where that of a wanted one is 1."""
    margin: NonNegativeFloat = 0.0
    """By how much the better reply should win, for reward models, DPO and SimPO."""


class Entropy(Section):
    weight: NonNegativeFloat = 0.0
    """Weight of the entropy bonus; with a `target`, its starting value."""
    target: PositiveFloat | None = None
    """Adapt the weight, and apply it only while the mean entropy is below this."""
    delta: PositiveFloat = 1e-4
    """Change of the adaptive weight per step."""
    min_weight: NonNegativeFloat = 0.0
    """Lower bound of the adaptive weight."""
    max_weight: NonNegativeFloat = 0.005
    """Upper bound of the adaptive weight."""


class Critic(Section):
    lr: PositiveFloat | None = None
    """Default: `optim.lr`."""
    warmup: NonNegativeInt = 0
    """First steps that train the critic alone."""
    clip: PositiveFloat = 0.2
    """Values are clipped to within this of those before the step."""


class Distill(Section):
    by: Literal["auto", "distribution", "token"] = "auto"
    """Compare the whole distribution at each position, or only the sampled token's log-prob. `auto` is `distribution`,
    unless a server is the teacher."""
    divergence: Literal["reverse", "forward", "js"] = "reverse"
    """KL(student, teacher), KL(teacher, student), or the Jensen-Shannon divergence."""
    sampled: Share = 1.0
    """The share of a step's rows whose replies the student samples. The others use the replies in the data."""
    hint: str | None = None
    """A column that the teacher is shown after the last user turn, and the student is not."""
    weight: PositiveFloat = 1.0
    """Weight of the divergence beside the rewards."""


class Pretrain(Section):
    data: DataList = Field(default_factory=list)
    """Text or demonstrations whose language-modelling loss is mixed into every update, `batch.prompts` rows a step."""
    weight: PositiveFloat = 1.0
    """Weight of that loss."""


class Optim(Section):
    name: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor keeps almost no state."""
    lr: Annotated[NonNegativeFloat | Literal["auto"], WrapValidator(_rate_or_auto)] = "auto"
    """Learning rate. Under `auto`, a run that samples steers it by how far each step moves the policy. Other methods
    have a number as their default, which is ten times as high with LoRA."""
    target_kl: PositiveFloat | None = None
    """The KL per token by which a step should move the policy under `auto`. Default: 1 / steps, and at most 0.02,
    with more for the first ten updates and for replies of under 16 tokens."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    no_decay: Annotated[list[Annotated[str, AfterValidator(_pattern)]], ONE_OR_MORE] = Field(default_factory=list)
    """Tensors that do not decay, by regular expressions for their lower-case names, as in `[bias,norm]`, or by the
    class of their module, as in `LayerNorm`."""
    clip: PositiveFloat | None = 1.0
    """Largest gradient norm."""
    warmup: Annotated[int | float, Field(ge=0), AfterValidator(_count_or_share)] = 0
    """Steps over which the learning rate rises; below 1, this share of the run's steps."""
    warmup_from_zero: bool = False
    """Begin the warm-up with a step at a rate of 0, as transformers does."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the policy with this decay per step, and write it to `final-ema/`."""

    def target_for(self, steps: int) -> float:
        """Returns `optim.target_kl` for a run of this length. If steps add up as in a random walk, all go as far."""
        return self.target_kl or min(0.02, 1 / steps)


class Lora(Section):
    rank: NonNegativeInt = 0
    """0 trains all weights."""
    alpha: PositiveFloat | None = None
    """Default: twice the rank."""
    targets: Names = Field(default_factory=list)
    """Names of the modules to adapt, such as `q_proj`, `lm_head` or `experts`. Default: `all-linear`, which is every
    linear layer but the head."""
    modules_to_save: Names = Field(default_factory=list)
    """Names of modules that are trained in full, and saved with the adapter."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Share of each adapter's inputs that an update drops. Only where nothing is sampled."""
    base_bits: Literal[4] | None = None
    """4 keeps the frozen base in NF4 (QLoRA); needs the `qlora` extra. It is refused where experts are fused."""


class Parallel(Section):
    shard: Literal["auto", "none", "optimizer", "full"] = "auto"
    """ZeRO 0, 2 or 3. `auto` is `full` on several GPUs, with offload or with `experts`, and otherwise `none`."""
    sequence: PositiveInt = 1
    """Workers that share one sequence (Ulysses). It is raised to a number that divides the workers."""
    experts: PositiveInt = 1
    """Workers over which each layer's experts are divided. It is raised to a number that divides the workers."""
    offload: bool = False
    """Keep weights, gradients and optimizer state on the host between uses."""
    timeout: PositiveFloat = 1800
    """Seconds that a worker waits for the others before one is declared hung."""
    restarts: NonNegativeInt = 3
    """How often the workers are restarted from the last checkpoint."""


class Checkpoint(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints; 0 is off. The last step is always saved."""
    minutes: NonNegativeFloat | None = 30
    """Most time between checkpoints, as far as whole steps allow; 0 is off."""
    keep: PositiveInt = 2
    """Newest checkpoints to keep, besides the best by `eval.metric`."""


class Eval(Section):
    data: DataList = Field(default_factory=list)
    """Held-out data, scored before, during and after training."""
    holdout: NonNegativeFloat = 0
    """Set aside this many of the training prompts for evaluation; below 1, this share of them."""
    every: NonNegativeInt = 0
    """Steps between evaluations; 0 evaluates only before and after."""
    metric: str = "score"
    """The figure that picks the best checkpoint: `score`, `loss`, `reward/NAME`, `pass@K`, `truncated` or
    `teacher_kl`. It is the mean over the data sets, unless it names one, as in `test/loss`."""
    patience: PositiveInt | None = None
    """The run ends after this many evaluations in a row without a better `eval.metric`."""
    rows: PositiveInt | None = None
    """Use only the first rows of each data set."""
    samples: PositiveInt = 1
    """Completions per prompt: the k of avg@k and pass@k."""
    temperature: NonNegativeFloat | None = None
    """Default: 0 (greedy) for one sample, `rollout.temperature` for several."""
    max_tokens: PositiveInt | None = None
    """Default: the longest limit in `rollout`."""
    filter_to: PathText | None = None
    """For `surefoot eval`: write the rows that were neither always nor never solved to this JSON Lines file."""


class Grading(Section):
    workers: PositiveInt | None = None
    """Reward processes per training worker, and tool calls that compute at once. Default: its share of the cores."""
    timeout: PositiveFloat = 30
    """Seconds that one reward may take on one completion."""
    memory_gb: PositiveFloat = 4
    """Memory limit of a reward process."""
