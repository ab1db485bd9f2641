"""What each `algorithm` is, and the defaults that depend on it or on having an agent."""

from typing import Any, Literal, NamedTuple


class Method(NamedTuple):
    """What the code outside `algorithms/` must know about a training method."""

    rows: Literal["prompts", "demonstrations", "preferences", "ratings"] = "prompts"
    score: str = "mean reward"
    """What an evaluation's `score` measures."""
    scores_supplied_tokens: bool = False
    """Whether its loss is on the log-probs of the data's replies."""
    compares_with_start: bool = False
    """Whether its score compares the policy with the model that the run began with."""


OFFLINE = {
    "sft": Method("demonstrations", "token accuracy", scores_supplied_tokens=True),
    "reward": Method("preferences", "accuracy"),
    "dpo": Method("preferences", "accuracy", scores_supplied_tokens=True, compares_with_start=True),
    "kto": Method("ratings", "accuracy", scores_supplied_tokens=True, compares_with_start=True),
}
"""The methods that learn from the replies in the data. Any other is `Method()`."""

AGENT_PRESET: dict[str, Any] = {"turns": {"most": 256, "timeout": 300}, "limits": {"tokens": 32768}}
"""The defaults for runs with an agent. It has limits of its own, so these only end one that has run away."""
PRESETS: dict[str, dict[str, Any]] = {
    "sft": {"optim": {"lr": 2e-5}},
    "reward": {"optim": {"lr": 2e-5}},
    "dpo": {"optim": {"lr": 1e-6}},
    "kto": {"optim": {"lr": 1e-6}},
    "ppo": {
        "rollout": {"samples": 1},
        "advantage": {"baseline": "critic", "scale": "none", "whiten": True},
        "loss": {"kl": 0.02, "kl_in": "reward"},
    },
    "grpo": {},
    "dr_grpo": {"advantage": {"scale": "none"}, "loss": {"average": "limit"}},
    "dapo": {
        "rollout": {"drop_constant": True, "refill": 4},
        "shaping": {"overlong": 0.2},
        "loss": {"clip_high": 0.28},
    },
    "gspo": {"loss": {"ratio": "sequence", "average": "sequence_means", "clip_low": 3e-4, "clip_high": 4e-4}},
    "rloo": {"advantage": {"baseline": "others", "scale": "none"}, "loss": {"average": "sequences"}},
    "cispo": {"loss": {"surrogate": "cispo", "clip_high": 4.0}},
    "dppo": {"loss": {"surrogate": "dppo"}},
    "gdpo": {"advantage": {"per_reward": True}},
    "reinforce_pp": {
        "advantage": {"baseline": "none", "scale": "none", "whiten": True},
        "loss": {"kl": 0.01, "kl_in": "reward"},
    },
    "distill": {"rollout": {"samples": 4}, "optim": {"lr": 1e-5}},
}
"""What each `algorithm` changes in the defaults. The user's own settings win."""
