"""Finds the teacher that a run names, and refuses one that cannot read the student's tokens."""

import filecmp
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.config import Config
from surefoot.data.template import Template
from surefoot.data.template.from_text import PLAIN
from surefoot.errors import InputError
from surefoot.jobs.inputs import Inputs
from surefoot.models.patches.processors import load_image_processor
from surefoot.models.spec import ModelSpec, resolve_model
from surefoot.parallel.world import World
from surefoot.sampling.vllm.teacher import ServedTeacher

_SAME_FAMILY = "Distillation compares them token by token. Take a teacher of the same family, or SFT on its replies."


def resolve_teacher(
    config: Config, inputs: Inputs, world: World, folder_of: Callable[[str], str]
) -> ModelSpec | ServedTeacher | None:
    """Finds and checks the distillation teacher. For `self` or the starting model, returns the student's own spec."""
    if not config.teacher:
        return None
    if config.teacher in ("self", config.model):
        return inputs.spec
    template = inputs.encoder.template
    if config.is_teacher_served:
        served = ServedTeacher(config.teacher, world, config.parallel.timeout)
        if other := world.on_main(lambda: served.first_other_token(inputs.tokenizer)):
            index, text = other
            raise _vocabulary_error(served.given, index, text or None, inputs.tokenizer.decode([index]))
        teachers_end = world.on_main(lambda: served.end_of_turn(inputs.tokenizer))
        # A server does not show its generation config. The student's tells whether it ends with that token by itself.
        if teachers_end is not None and teachers_end not in (inputs.tokenizer.eos_token_id, *inputs.spec.stop_ids()):
            template.teacher_stops = frozenset([teachers_end])
            served.ends = template.answer_stop_ids()
        return served
    spec = resolve_model(folder_of(config.teacher), "teacher", config.remote_code, revisions=config.revisions)
    if spec.is_classifier:
        raise InputError(f"{spec.given} is {spec.kind}, not a language model. Did you mean rewards={config.teacher}?")
    if world.on_main(lambda: _is_same_model(spec, inputs.spec)):
        return inputs.spec
    tokenizer = spec.load_tokenizer()
    _check_vocabulary(spec, tokenizer, inputs.tokenizer)
    _check_images(spec, tokenizer, config, inputs)
    template.teacher_stops = _other_stops(spec, tokenizer, inputs)
    return spec


def _other_stops(spec: ModelSpec, tokenizer: Any, inputs: Inputs) -> frozenset[int]:
    """Returns the teacher's end tokens, or none if it declares the same ones as the student does."""
    student = inputs.encoder.template
    try:
        teacher = Template(tokenizer, model_stops=spec.stop_ids())
    except InputError:  # It is never asked through its own template, so a broken one is no obstacle.
        teacher = Template(tokenizer, PLAIN, model_stops=spec.stop_ids())
    teachers = spec.stop_ids()
    students = inputs.spec.stop_ids()
    has_same_tokens = teacher.end == student.end and tokenizer.eos_token == student.tokenizer.eos_token
    # Saving a student adds its template's end token to its list, which makes it no other model.
    if has_same_tokens and teachers[:1] == students[:1] and set(teachers) <= set(students):
        return frozenset()
    return teacher.answer_stop_ids()


def _is_same_model(first: ModelSpec, second: ModelSpec) -> bool:
    """Returns whether two specs name the same model, or identical copies of its folder."""
    return _is_same_folder(first.base, second.base) and _is_same_folder(first.adapter, second.adapter)


def _is_same_folder(first: str | None, second: str | None) -> bool:
    if first == second:
        return True
    if not (first and second and Path(first).is_dir() and Path(second).is_dir()):
        return False
    names = {file.name for folder in (first, second) for file in Path(folder).iterdir() if file.is_file()}
    return all(filecmp.cmpfiles(first, second, [name], shallow=False)[0] for name in names)


def _check_vocabulary(spec: ModelSpec, teachers: Any, students: Any) -> None:
    teacher_tokens = {index: token for token, index in teachers.get_vocab().items()}
    student_tokens = {index: token for token, index in students.get_vocab().items()}
    for index in sorted(teacher_tokens.keys() | student_tokens.keys()):
        if teacher_tokens.get(index) != student_tokens.get(index):
            raise _vocabulary_error(spec.given, index, teacher_tokens.get(index), student_tokens.get(index))


def _vocabulary_error(given: str, index: int, teachers: str | None, students: str | None) -> InputError:
    teachers, students = ("missing" if token is None else repr(token) for token in (teachers, students))
    return InputError(
        f"{given} has another vocabulary than the student. The first token that differs is {index}: {teachers} for "
        f"the teacher, and {students} for the student. {_SAME_FAMILY}"
    )


def _check_images(spec: ModelSpec, tokenizer: Any, config: Config, inputs: Inputs) -> None:
    """Refuses a teacher whose image tokens differ from the student's, since it is fed the student's."""
    groups = (group for data in (*inputs.train, *inputs.held_out) for group in data.known_groups)
    group = next((group for group in groups if group.images), None)
    if group is None:
        return
    processor = load_image_processor(spec, tokenizer, config.images)
    if processor is None:
        raise InputError(f"{spec.given} takes no images, and {group.example.where} has one. Take a teacher that does.")
    image = group.images[0]
    if processor.describe(image.source).tokens.tolist() != image.tokens.tolist():
        raise InputError(f"{spec.given} turns an image into other tokens than the student does. {_SAME_FAMILY}")


def longest_hint(inputs: Inputs) -> int:
    """Returns the most tokens that a hint adds to a teacher's prompt."""
    lengths = [0]
    for data in (*inputs.train, *inputs.held_out):
        lengths += [len(group.hinted.prompt) - len(group.prompt) for group in data.known_groups if group.hinted]
    return max(lengths)


def check_teacher_context(teacher: ModelSpec | ServedTeacher, longest: int, hint: int) -> None:
    """Refuses a teacher whose context cannot hold the student's `longest` sequence plus `hint` tokens."""
    if teacher.context and longest + hint > teacher.context:
        raise InputError(
            f"The teacher reads up to {teacher.context} tokens, and would be given up to {longest + hint}. Set "
            f"limits.tokens={teacher.context - hint}, or lower rollout.max_tokens."
        )
