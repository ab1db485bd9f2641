"""`surefoot inspect` and `surefoot grade`: a file's rows, one record each, with no weights loaded."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

from surefoot.config import Config, load_config, read_settings
from surefoot.data import DataSet, describe, example_for_grading, load_data, read_rows
from surefoot.data.readers.text import column_key
from surefoot.data.rows.task import Task
from surefoot.data.unseen import UnseenText, columns_beside_the_prompt, texts_in
from surefoot.errors import InputError, log
from surefoot.groups import Example, Group, Score
from surefoot.rewards import Sample, status, total, within_range
from surefoot.rewards.graders import Graders
from surefoot.rewards.names import is_function, rewards_by_name
from surefoot.rollout.tools import describe_tools

if TYPE_CHECKING:
    from surefoot.data.encode import Encoder


def inspected_rows(file: str, words: Sequence[str]) -> Iterator[dict[str, Any]]:
    if not file.lower().endswith((".yaml", ".yml")):
        return _inspected(read_settings(words) | {"data": file})
    settings = read_settings([file, *words])
    specs = load_config(settings).data
    if not specs:
        raise InputError(f"{file} is read as a config, and has no `data`. Add it, or give the file of rows itself.")
    return chain.from_iterable(_inspected({"algorithm": "grpo"} | settings | {"data": [spec]}) for spec in specs)


def _inspected(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    config = load_config(settings)
    if config.agent:  # It writes its own prompts, so there are no tokens to show.
        data = load_data(config.data[0], "tasks", config.columns, config.limits.skipped, config.revisions)
        return map(describe, data.examples)
    purpose = None
    if "algorithm" in settings:
        purpose = config.method.rows
        if config.algorithm == "distill" and config.distill.sampled < 1:
            purpose = "demonstrations"
    data = load_data(config.data[0], purpose, config.columns, config.limits.skipped, config.revisions, _task(config))
    unseen = UnseenText(config.columns, _columns_read_elsewhere(config, data))
    if not config.model:
        for example in data.examples:
            understood = [example.prompt, [reply.content for reply in example.replies], example.tools]
            filled = [example.row[name] for name in example.row if f"{{{name}}}" in (config.template or "")]
            unseen.add(data.name, example, list(texts_in([understood, filled])), purpose)
        unseen.report()
        return map(describe, data.examples)
    if purpose is None:
        replies = min(len(example.replies) for example in data.examples)
        config = load_config(settings | {"algorithm": ("grpo", "sft", "dpo")[min(replies, 2)]})
        log.info(f"Showing the tokens for algorithm={config.algorithm}.")
    return _with_tokens(config, data, unseen)


def _columns_read_elsewhere(config: Config, data: DataSet) -> set[str]:
    columns = columns_beside_the_prompt([data])
    if config.environment:
        return columns
    specs = rewards_by_name(config.rewards)
    functions = {name: spec for name, spec in specs.items() if is_function(spec)}
    with Graders(functions, config.grading, processes=1) as graders:
        return graders.columns_read(columns)


def _task(config: Config) -> Task:
    if not config.model:
        return Task(config.prompt, config.system)
    from surefoot.jobs.checkpoint_models import model_folder
    from surefoot.jobs.loading import task_for

    return task_for(config, model_folder(config.model))


def _load_encoder(config: Config, examples: Sequence[Example]) -> "Encoder":
    from surefoot.jobs.checkpoint_models import model_folder
    from surefoot.jobs.loading import encoder_for, policy_spec
    from surefoot.models.weights import silence_transformers

    silence_transformers()
    spec = policy_spec(config, model_folder(config.model), weights=False)
    return encoder_for(config, spec, any(isinstance(example.prompt, list) for example in examples))


def _with_tokens(config: Config, data: DataSet, unseen: UnseenText) -> Iterator[dict[str, Any]]:
    from surefoot.algorithms import choose_algorithm

    encoder = _load_encoder(config, data.examples)
    log.info(f"In the chat template, {encoder.template.describe()}.")
    if offered := describe_tools(config.tools, config.turns.env).schemas:
        data.examples = [replace(example, tools=offered) for example in data.examples]
    if config.online:
        encoder.template.check_episodes(offered, environment=bool(config.environment))
    groups = encoder.encode_all(data, choose_algorithm(config).encoding, config.limits.skipped, unseen)
    unseen.report()
    for group in groups:
        sequences = []
        for sequence in _masked_sequences(group):
            if config.algorithm == "reward":
                sequence.pop()  # Its last token only marks where the score is read.
            sequences.append(_spans(sequence, encoder.template.tokenizer))
        yield describe(group.example) | {"sequences": sequences}


def _masked_sequences(group: Group) -> list[list[tuple[int, bool]]]:
    """Returns a group's root-to-leaf sequences as (token, is trained) pairs. A shared token is trained in the first."""
    prompt = [(token, False) for token in group.prompt.tolist()]
    sequences = []
    for trajectory in group.trajectories:
        loss_mask = trajectory.loss_mask.copy()
        for path in trajectory.paths():
            own = zip(trajectory.tokens[path].tolist(), loss_mask[path].tolist(), strict=True)
            sequences.append([*prompt, *own])
            loss_mask[path] = False
    return sequences or [prompt]


def _spans(sequence: list[tuple[int, bool]], tokenizer: Any) -> list[dict[str, Any]]:
    spans = []
    for is_trained, run in groupby(sequence, lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        spans.append({"text": tokenizer.decode(tokens), "tokens": len(tokens), "trained": is_trained})
    return spans


def graded_rows(file: str, words: Sequence[str]) -> Iterator[dict[str, Any]]:
    config = load_config(read_settings(words) | {"data": file})
    if not config.rewards:
        raise InputError("The setting rewards is missing. Give it, as in rewards=math.")
    if models := [spec.name for spec in config.rewards if not is_function(spec)]:
        raise InputError(f"rewards={models[0]} is a model, and `grade` loads none. Use `surefoot eval`.")
    task = _task(config)
    samples = []
    for name, line, row in read_rows(config.data[0], config.columns.values(), config.revisions):
        example = example_for_grading(row, name, line, config.columns, task)
        finished = str(row.get("finished")).lower() != "false"
        samples.append(Sample(example, _response(row, f"{name}:{line}", config), finished=finished))
    if config.model:
        samples = _parsed_by_template(config, samples)
    specs = rewards_by_name(config.rewards)
    with Graders(specs, config.grading, config.grading.workers or min(16, os.cpu_count() or 1)) as graders:
        # Finds a missing column. A gold answer that cannot be read only costs its own row.
        graders.check([sample.example for sample in samples])
        jobs = [graders.submit(sample) for sample in samples]
        groups = [list(siblings) for _, siblings in groupby(samples, lambda sample: sample.example.prompt)]
        for job, group_scores in zip(jobs, chain(*graders.grade_groups(groups)), strict=True):
            yield _record(job.result() | group_scores, {name: spec.weight for name, spec in specs.items()})


def _parsed_by_template(config: Config, samples: list[Sample]) -> list[Sample]:
    """Parses each saved response into reasoning, answer and tool calls, under the model's chat template."""
    encoder = _load_encoder(config, [sample.example for sample in samples])
    tools = describe_tools(config.tools, config.turns.env).schemas
    parsed = []
    for sample in samples:
        template = encoder.template_for(sample.example)
        prompt = template.writer.prompt([{"role": "user", "content": "?"}], None)
        parsed.append(replace(sample, parsed=template.parse(sample.completion, prompt, tools)))
    return parsed


def _response(row: Mapping[str, Any], where: str, config: Config) -> str:
    cells = {column_key(name): value for name, value in row.items() if value is not None}
    names = ["response", "completion"]
    if "response" in config.columns:
        names = [config.columns["response"]]
    for name in names:
        response = cells.get(column_key(name))
        if isinstance(response, list) and response and isinstance(response[-1], Mapping):
            response = response[-1].get("content")
        if isinstance(response, str | int | float):
            return str(response)
    raise InputError(
        f'{where} has no text in a "response" column; its columns are {", ".join(map(str, row))}. Name the one to '
        "grade with columns.response=<column>."
    )


def _record(scores: Mapping[str, Score], weights: Mapping[str, float]) -> dict[str, Any]:
    scores = {name: within_range(score) for name, score in scores.items()}
    record: dict[str, Any] = {"reward": total(scores, weights), "status": status(scores)}
    if len(scores) > 1:
        record["rewards"] = {name: score.value for name, score in scores.items()}
    if details := [score.detail for score in scores.values() if score.status != "ok" and score.detail]:
        record["detail"] = details[0]
    return record
