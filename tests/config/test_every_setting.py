"""Every setting, under every algorithm, takes effect, is refused, or is named in a warning.

`make test` shows each setting's effect under one algorithm, and `make test-all` under all that accept it.
"""

import json
import os
import random
from contextlib import ExitStack
from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from setting_cases import CASES, OWN_CLASS, PLUGINS, TEACHER
from tiny import ALONE, CHARACTERS, END, TEMPLATE, favour, make_tokenizer, rows_for, save_model, settings_for
from tiny_vlm import as_bytes, noise

import surefoot
from surefoot import InputError, RunError
from surefoot.api import training_config
from surefoot.config import Config, load_config
from surefoot.config.ignored import ignored_settings
from surefoot.config.parse import merge, setting_names, value_of
from surefoot.config.presets import PRESETS
from surefoot.jobs import train as jobs
from surefoot.jobs.requests.request import Request
from surefoot.launch import worker
from surefoot.rewards.graders import Graders

pytestmark = pytest.mark.usefixtures("shared_graders")

OFFLINE = ("sft", "reward", "dpo", "kto")
ONE_PER_CLASS = (*OFFLINE, "grpo")
TALKATIVE = "{{ mood }}{{ strftime_now('%Y') }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"


class Reached(BaseException):
    """Ends a run at the function that a setting must reach, with what arrived there."""


class Lab:
    """Makes tiny runs, each only once."""

    def __init__(self, folder, vision):
        self.folder = folder
        self.numbers = count()
        self.outcomes = {}
        (folder / "plugins.py").write_text(PLUGINS)
        (folder / "own.py").write_text(OWN_CLASS)
        small = {"num_hidden_layers": 1}
        talkative = make_tokenizer(
            TALKATIVE + TEMPLATE.replace("<|end|>", CALLS + "<|end|>"), characters=CHARACTERS + "()*E'|"
        )
        self.model = save_model(folder / "plain", edit=favour(END, 0.4), **small)
        self.files = {
            "<terse>": save_model(folder / "terse", edit=favour(END, 0.7), **small),
            "<talkative>": save_model(folder / "talkative", tokenizer=talkative, vocab_size=70, **small),
            "<experts>": save_model(folder / "experts", "qwen3_moe", **small),
            "<vision>": vision,
            "<own class>": f"{folder}/own.py:Reversed",
        }

    def settings(self, algorithm, changes):
        rows = rows_for(algorithm, 4)
        for index, row in enumerate(rows):
            row.update(topic=f"t{index}", marked=index > 0)
        rows[-1]["prompt"] = "cdefghijcdef"  # Longer than the cases' limits.
        made = self.files | {
            "<held-out>": rows_for(algorithm, 3, seed=1),
            "<images>": [row | {"images": [as_bytes(noise(0))]} for row in rows],
            "<links>": [row | {"images": ["http://127.0.0.1:9/a.png"]} for row in rows],
        }
        own = {"data": rows, "batch.prompts": 2, "optim.lr": 0.01}
        if algorithm not in OFFLINE:
            own["rollout.max_tokens"] = 6
        if algorithm == "distill":
            changes = TEACHER | changes
        if "resume_from" in changes:
            made["<first step>"] = str(self.outcome(algorithm, {"steps": 1})["path"])
        for name, value in changes.items():
            if isinstance(value, str):
                value = made.get(value, value.replace("<plugins>", f"{self.folder}/plugins.py"))
            own[name] = value
        return merge(settings_for(self.model, algorithm), own)

    def outcome(self, algorithm, changes, train=lambda settings: surefoot.train(**settings)):
        key = algorithm, json.dumps(changes, sort_keys=True)
        if key not in self.outcomes:
            self.outcomes[key] = self._run(self.settings(algorithm, changes), train)
        return self.outcomes[key]

    def _run(self, settings, train):
        run = surefoot.Run(self.folder / f"run-{next(self.numbers)}")
        passes = count()
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            skip_what_no_case_reads(patch)
            patch.setattr("surefoot.launch.launcher.find_spec", lambda name: None)  # No Ray is asked.
            patch.setattr("torch.cuda.device_count", lambda: 0)
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: _tick(passes)))
            try:
                train(settings | {"output": run.path})
            except (InputError, RunError) as error:
                return {"error": str(error)}
        (file,) = run.final.glob("*model.safetensors")
        return {
            "error": None,
            "path": run.path,
            "weights": torch.cat([weight.flatten() for weight in load_file(file).values()]),
            "evaluations": run.evaluations,
            "files": sorted(str(path.relative_to(run.path)) for path in run.path.rglob("*")),
            "passes": next(passes),
            "warnings": (run.path / "warnings.jsonl").read_text(),
        }

    def arrival(self, algorithm, changes, case):
        """What reaches the function that the case names, or None if the run does not come there."""

        def arrive(*given, **named):
            raise Reached(case.argument(*given, **named))

        def elsewhere(*_, **__):
            raise Reached(None)

        def join_as_a_worker(job, *_):
            worker.join(job, torch.device("cpu"))

        settings = {"output": self.folder / "unused"} | self.settings(algorithm, changes)
        with pytest.MonkeyPatch.context() as patch:
            if case.seen_in.endswith("graders.ProcessPool"):
                patch.setattr("surefoot.jobs.setup.Graders", Graders)  # Shared ones have their pool already.
            patch.setattr("surefoot.sampling.vllm.engine.ServerProcess", elsewhere)
            patch.setattr("surefoot.training.loop.TrainingLoop.step", elsewhere)
            skip_what_no_case_reads(patch)
            if case.seen_in.endswith("of_process_group"):
                patch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
                patch.setattr("surefoot.launch.local.run_locally", join_as_a_worker)
            elif case.seen_in.endswith("ModelLoader"):
                patch.setattr("surefoot.launch.local.run_locally", lambda job, *_: worker.run(job, ALONE, bool))
            patch.setattr(case.seen_in, arrive)
            with pytest.raises((Reached, InputError)) as ending:
                surefoot.train(**settings)
        if ending.type is Reached:
            return ending.value.args[0]
        return None


def skip_what_no_case_reads(patch):
    """These would take much of a tiny run's time, and have their own tests."""
    patch.setattr("surefoot.reporting.report.LiveReport.write", lambda report: None)
    patch.setattr("surefoot.training.recorder.closing_lines", lambda *_: [])
    patch.setattr("surefoot.models.probing.probe._packing_obstacle", lambda backbone: None)


def _tick(counter):
    next(counter)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, models):
    return Lab(tmp_path_factory.mktemp("settings"), models("idefics3"))


def verdict(lab, algorithm, name, changes):
    try:
        config = training_config(Request.of(None, lab.settings(algorithm, changes)))
    except InputError:
        return "refused"
    if name in ignored_settings(config):
        return "warned of"
    return "accepted"


def value_under(algorithm, name):
    """The case's value, unless that is the algorithm's own."""
    if name == "algorithm":
        return {"dpo": "reward", "reward": "dpo", "sft": "dpo", "kto": "grpo", "ppo": "grpo"}.get(algorithm, "ppo")
    if CASES[name].value == value_of(load_config({"algorithm": algorithm}), name):
        return value_of(Config(), name)
    return CASES[name].value


def is_shared_with_grpo(lab, algorithm, name, changes):
    """Presets of one class need their own run only for what they change, and for what GRPO does not accept."""
    section, _, key = name.partition(".")
    if algorithm in ONE_PER_CLASS or key in PRESETS[algorithm].get(section, ()):
        return False
    if algorithm == "ppo" and section in ("advantage", "shaping", "critic"):
        return False
    return verdict(lab, "grpo", name, changes) == "accepted"


def algorithms_to_try(lab, name, without):
    """Returns all that accept the setting under `make test-all`, and otherwise one of them."""
    algorithms = list(PRESETS)
    random.Random(name.partition(".")[0]).shuffle(algorithms)  # A section's settings share their unchanged runs.
    accepting = []
    for algorithm in algorithms:
        changes = without | {name: value_under(algorithm, name)}
        is_accepted = verdict(lab, algorithm, name, changes) == "accepted"
        if is_accepted and not is_shared_with_grpo(lab, algorithm, name, changes):
            accepting.append(algorithm)
        if accepting and not os.environ.get("SUREFOOT_TEST_ALL"):
            break
    return accepting


def differ(first, second):
    if not isinstance(first, torch.Tensor):
        return first != second
    return first.shape != second.shape or (first - second).abs().max() > 1e-5


def test_each_setting_has_a_case():
    assert list(CASES) == setting_names()


@pytest.mark.parametrize("name", CASES)
def test_a_setting_that_is_accepted_takes_effect(lab, name):
    case = CASES[name]
    without = case.needs | case.shows_with
    observed = algorithms_to_try(lab, name, without)
    for algorithm in observed:
        changes = without | {name: value_under(algorithm, name)}
        if case.argument:
            arrived = lab.arrival(algorithm, changes, case)
            assert arrived and arrived != lab.arrival(algorithm, without, case), algorithm
            continue
        before = lab.outcome(algorithm, without)
        after = lab.outcome(algorithm, changes)
        if case.seen_in != "error":
            assert before["error"] is None, algorithm
            if after["error"] and after["error"].startswith(f"{name}="):
                continue  # It was refused once the model was known.
            assert after["error"] is None or (name, algorithm) == ("algorithm", "sft"), algorithm
        assert differ(before[case.seen_in], after.get(case.seen_in, torch.zeros(0))), algorithm
    assert observed or name == "eval.filter_to"  # That is for `surefoot eval`.


@pytest.mark.parametrize("algorithm", PRESETS)
def test_a_setting_that_lacks_what_it_needs_is_refused_or_warned_of(lab, algorithm):
    preset = load_config({"algorithm": algorithm})
    for name, case in CASES.items():
        has_it = all(value_of(preset, needed) != value_of(Config(), needed) for needed in case.needs)
        is_in_use = name == "shaping.baseline" and preset.advantage.baseline in ("critic", "none")
        if name.startswith("critic.") or name == "advantage.lam":
            has_it = algorithm == "ppo" and name != "critic.clip"
        if name.startswith("distill."):
            has_it = algorithm == "distill"
        if case.needs and not has_it and not is_in_use and not name.startswith("images."):
            assert verdict(lab, algorithm, name, {name: value_under(algorithm, name)}) != "accepted", name


@pytest.mark.parametrize("algorithm", PRESETS)
def test_what_is_refused_or_warned_of_would_indeed_do_nothing(lab, algorithm):
    """All at once, past the refusal, as a stored run would have them. One warning names them."""
    changes = {"images.resize_to": 64}
    for name in CASES:
        trial = changes | {name: value_under(algorithm, name)}
        try:
            if name != "algorithm" and name in ignored_settings(load_config(lab.settings(algorithm, trial))):
                changes = trial
        except InputError:
            continue
    after = lab.outcome(algorithm, changes, lambda settings: jobs.train(load_config(settings), ALONE, bool))
    assert len(changes) > 20 and after["error"] is None
    assert not differ(after["weights"], lab.outcome(algorithm, {})["weights"])
    (warning,) = [line for line in after["warnings"].splitlines() if "These are ignored" in line]
    assert [name for name in changes if name not in warning] == []
