"""Writes an export's model card."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from surefoot.data.rows.task import Task
from surefoot.data.template import Template
from surefoot.models.saving.base_record import base_name
from surefoot.models.spec import HEAD_FILE, ModelSpec
from surefoot.redaction import hide_in_message
from surefoot.version import __version__

CARD = "README.md"


@dataclass(frozen=True)
class Card:
    name: str
    """The repository's name, or else the folder's."""
    spec: ModelSpec
    task: Task
    training: Mapping[str, Any]
    """What `training_record.record_of` returned. It is empty for a model that lies in no run."""
    template: Template | None
    gguf: str | None

    def write(self, folder: Path) -> None:
        parts = [
            f"---\n{yaml.safe_dump(self._metadata(), sort_keys=False)}---",
            f"# {_code(self.name)}",
            self._introduction(),
            *self._method(),
            *self._scores(),
            "## How to use it",
            *self._inputs(),
            *self._usage(folder),
        ]
        (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    def _metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {"library_name": "peft" if self.spec.adapter else "transformers"}
        metadata["pipeline_tag"] = "text-generation"
        if self.spec.is_classifier:
            metadata["pipeline_tag"] = "text-classification"
        elif self.spec.has_tower:
            metadata["pipeline_tag"] = "image-text-to-text"
        if base := base_name(self.spec):
            metadata["base_model"] = base
        return metadata | {"tags": ["surefoot"]}

    def _introduction(self) -> str:
        text = f"This is {self.spec.kind}"
        if base := base_name(self.spec):
            text += f", trained from {_code(base)}"
        return f"{text}. It was exported with surefoot {__version__}."

    def _method(self) -> list[str]:
        if not self.training:
            return []
        what = "the moving average of the weights" if self.training["is_averaged"] else "the weights"
        rows = [[_code(key), _code(str(value))] for key, value in self.training["settings"].items()]
        return ["## Training", f"It has {what} after step {self.training['step']}.", _table(["Setting", "Value"], rows)]

    def _scores(self) -> list[str]:
        if not self.training:
            return []
        if not self.training["scores"]:
            return ["## Scores", "These weights were not scored on held-out rows."]
        rows = []
        for row in self.training["scores"]:
            rows.append([_code(row["data"]), str(row["rows"]), _code(row["figure"]), row["before"], row["after"]])
        header = ["Held-out data", "Rows", "Figure", "Step 0", f"Step {self.training['step']}"]
        note = "The run measured these before the export, and ± is one standard error."
        if self.training["has_not_improved"]:
            note += " No step beat step 0, the model that the run began with."
        return ["## Scores", _table(header, rows), note]

    def _inputs(self) -> list[str]:
        parts = []
        if self.task.system:
            parts += ["The chat template adds this system message unless you give one:", _block(self.task.system)]
        if self.task.prompt:
            parts += ["It was trained on prompts of this form, with a row's columns in the braces:"]
            parts += [_block(self.task.prompt)]
        return [hide_in_message(part) for part in parts]

    def _usage(self, folder: Path) -> list[str]:
        if (folder / HEAD_FILE).exists():
            return [f"Its head is in `{HEAD_FILE}`, which only surefoot reads. Give its folder as `rewards=`."]
        parts = [_block("\n".join(self._program()), "python")]
        if self.spec.adapter or self.spec.is_classifier:
            return parts
        commands = ["ollama create my-model -f Modelfile", "ollama run my-model"]
        if self.gguf:
            commands.append(f"llama-server -m {self.gguf} --jinja")
        return [*parts, "In its folder, where these programs know its architecture:", _block("\n".join(commands), "sh")]

    def _program(self) -> list[str]:
        loader = "AutoModelForCausalLM"
        if self.spec.is_classifier:
            loader = "AutoModelForSequenceClassification"
        elif self.spec.has_tower:
            loader = "AutoModelForImageTextToText"
        imports = [loader, "AutoTokenizer"]
        options = ""
        texts = {"user": "Your prompt"}
        if self.spec.is_classifier:
            texts["assistant"] = "A reply"
            options = ", num_labels=1" if self.spec.adapter else ""
            use = ["model.config.pad_token_id = tokenizer.pad_token_id", "print(model(**inputs).logits)"]
        else:
            imports.append("GenerationConfig")
            use = [
                "settings = GenerationConfig.from_pretrained(name)  # It has the stop tokens.",
                "output = model.generate(**inputs, generation_config=settings, max_new_tokens=256)",
                "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
            ]
        encode = ["inputs = tokenizer('Your prompt', return_tensors='pt')"]
        if self.template:
            content = self.template.writer.renderer.content
            conversation = [{"role": role, "content": content(text)} for role, text in texts.items()]
            ask = f"add_generation_prompt={not self.spec.is_classifier}"
            encode = [
                f"messages = {conversation!r}",
                f"inputs = tokenizer.apply_chat_template(messages, {ask}, return_dict=True, return_tensors='pt')",
            ]
        head = [f"from transformers import {', '.join(imports)}"]
        if self.spec.adapter and not self.spec.has_tower:  # Only PEFT's own classes make room for new tokens.
            head = [f"from peft import {loader.replace('Auto', 'AutoPeft')}"]
            head.append(f"from transformers import {', '.join(imports[1:])}")
            loader = loader.replace("Auto", "AutoPeft")
        if self.spec.overrides:  # The adapter was trained with these, and its base lacks them.
            options += f", **{dict(self.spec.overrides)!r}"
        return [
            *head,
            "",
            f"name = {self.name!r}",
            "tokenizer = AutoTokenizer.from_pretrained(name)",
            f"model = {loader}.from_pretrained(name{options})",
            *encode,
            *use,
        ]


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str = "text") -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _code(text: str) -> str:
    """Returns the text as a Markdown code span on one line, in which no markup counts."""
    text = " ".join(text.split())
    fence = _fence(text, 1)
    if len(fence) > 1:
        text = f" {text} "
    return f"{fence}{text}{fence}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
