"""Random trees of tokens, and what plain transformers makes of each root-to-leaf sequence run alone."""

import random
from dataclasses import replace

import numpy as np
import torch
from tiny import load_plain, plain_gradients

from surefoot.algorithms import Term
from surefoot.config.sections import Optim
from surefoot.groups import Example, Fork, Group, Trajectory
from surefoot.learner.learner import Learner
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.learner.optimizer import Optimizer
from surefoot.models.loader import LoadOptions, load_model
from surefoot.models.spec import resolve_model
from surefoot.parallel import exchange
from surefoot.parallel.shard import Placement, full_tensor

DEPTH = 6


def random_tokens(rng, longest):
    """Of few kinds, so that branches often begin alike by chance."""
    return rng.choices(range(10, 13), k=rng.randint(1, longest))


def random_trajectory(rng):
    """A trajectory, and its root-to-leaf sequences as indices into its tokens. Nodes are stored in a random order."""
    depth = rng.choice([1, 2, 4, DEPTH])
    tokens, loss_mask, forks, leaves = [], [], [], []
    waiting = [([], 1)]
    while waiting:
        above, level = waiting.pop(rng.randrange(len(waiting)))
        run = random_tokens(rng, 5)
        if tokens and above[-1] != len(tokens) - 1:
            forks.append(Fork(len(tokens), above[-1]))
        path = [*above, *range(len(tokens), len(tokens) + len(run))]
        tokens += run
        loss_mask += [level == depth or rng.random() < 0.6] * len(run)
        if level == depth:
            leaves.append(path)
        else:
            waiting += [(path, level + 1)] * rng.choice([1, 1, 2, 2, 3] if len(tokens) < 40 else [1])
    columns = {"advantage": np.array([rng.gauss(0, 1) for _ in range(sum(loss_mask))], np.float32)}
    return Trajectory(np.array(tokens), np.array(loss_mask), columns=columns, forks=tuple(forks)), leaves


def random_groups(seed):
    """Groups under one system prompt, and each trajectory's sequences by (group, sibling)."""
    rng = random.Random(seed)
    system = random_tokens(rng, 9)
    groups, leaves = [], {}
    for index in range(rng.randint(1, 3)):
        trajectories = []
        for sibling in range(rng.randint(1, 3)):
            trajectory, leaves[index, sibling] = random_trajectory(rng)
            trajectories.append(trajectory)
        groups.append(Group(Example(""), np.array(system + random_tokens(rng, 6)), tuple(trajectories)))
    return groups, leaves


def objective(weighted_sums, per_token):
    """Of each trajectory's weighted log-probs. The second form needs all of a tree's tokens at once."""
    return weighted_sums.sum() if per_token else (weighted_sums / 10).sin().sum()


def plain_result(folder, seed):
    """(log-probs by (group, sibling), gradients)."""
    model = load_plain(folder)
    groups, leaves = random_groups(seed)
    logprobs, sums = {}, []
    for (index, sibling), paths in leaves.items():
        prompt, trajectory = groups[index].prompt.tolist(), groups[index].trajectories[sibling]
        by_token = {}
        for path in paths:
            ids = torch.tensor(prompt + trajectory.tokens[path].tolist())
            chosen = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
            by_token |= dict(zip(path, chosen, strict=True))
        trained = torch.stack([by_token[token] for token in np.flatnonzero(trajectory.loss_mask)])
        logprobs[index, sibling] = trained.detach()
        sums.append(trained @ torch.tensor(trajectory.columns["advantage"]))
    objective(torch.stack(sums), per_token=seed % 2 == 0).backward()
    return logprobs, plain_gradients(model)


def learner_for(folder, world, shard="none", sync_every_pass=False):
    """With no `Config` and no data set."""
    model = load_model(resolve_model(folder), Placement(world, shard=shard), LoadOptions(trainable=True))
    runner = MicrobatchRunner(world, 1, 1, lockstep=shard != "none" or world.cp_size > 1)
    optimizer = Optimizer(model.trained_weights(), Optim(), 0.0, world)
    return Learner({"policy": model}, runner, {"policy": optimizer}, sync_every_pass=sync_every_pass)


def our_result(learner, seed):
    """As `plain_result`. Each group's tokens start on one worker alone, as they do after sampling."""
    world, per_token = learner.world, seed % 2 == 0
    learner.runner.budget = [1, 12, 25, 60, 1000][seed % 5]
    groups = [replace(group, owner=index % world.size) for index, group in enumerate(random_groups(seed)[0])]
    groups = exchange.share_stubs(world, groups)

    def loss(batch, scores):
        return objective(batch.sum_by_completion(scores.values * batch.columns["advantage"]), per_token), {}

    scored = exchange.replicate(world, learner.forward(groups, {"logprobs": "policy"}))
    logprobs = {
        (index, sibling): torch.tensor(trajectory.columns["logprobs"])
        for index, group in enumerate(scored)
        for sibling, trajectory in enumerate(group.trajectories)
    }
    learner.forward_backward([Term("loss", "policy", groups, 1, loss, per_token=per_token)])
    learner.optimizers["policy"].reduce()
    weights = learner.policy_weights
    return logprobs, {f"policy/{name}": full_tensor(weight.grad).clone() for name, weight in weights.items()}
