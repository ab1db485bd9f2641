"""Writes Ollama's Modelfile. Ollama cannot run a Jinja template, so it gets one in Go that frames turns alike."""

from pathlib import Path
from string import Template as Form
from typing import Any, NamedTuple

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import Template
from surefoot.errors import first_line, log
from surefoot.models.base_files import GENERATION_CONFIG, read_json

MODELFILE = "Modelfile"
_SLOT = "\ue000slot\ue001"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_GO_TEMPLATE = Form(r'''TEMPLATE """
{{- if .System }}{{ $before_system }}{{ .System }}{{ $after_system }}
{{- else }}{{ $opening }}{{ end }}
{{- $$last := "" }}
{{- range .Messages }}{{ if ne .Role "system" }}
  {{- if eq .Role "assistant" }}{{ $before_reply }}
  {{- else if eq $$last "assistant" }}{{ $after_reply }}
  {{- else if $$last }}{{ "\n\n" }}{{ end }}
  {{- .Content }}{{ $$last = .Role }}
{{- end }}{{ end }}
{{- if ne $$last "assistant" }}{{ $asking }}{{ end }}"""''')


class Frame(NamedTuple):
    """The texts that a chat template puts around those of the messages."""

    opening: str
    """What leads up to the user's first words when no system message is given. It holds the default one."""
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    asking: str
    """What follows the user's last words."""


def write_modelfile(folder: Path, weights: str, template: Template | None, saved: Any, system: str | None) -> None:
    """Writes Ollama's Modelfile. `weights` is a GGUF file or `.`, and `saved` is the chat template as stored."""
    generation = read_json(folder / GENERATION_CONFIG)
    lines = [f"FROM {weights}"]
    if template:
        try:
            lines += _chat_lines(frame_of(template, saved), system)
        except UnusableRow as reason:
            log.warning(f"The Modelfile leaves the chat template to Ollama, since {reason}.")
        stop_ids = template.stop_ids(generation.get("eos_token_id"))
        for token in template.specials:
            if template.tokenizer.convert_tokens_to_ids(token) in stop_ids and _is_quotable(token):
                lines.append(f'PARAMETER stop """{token}"""')
    lines.append(f"PARAMETER repeat_penalty {generation.get('repetition_penalty') or 1}")  # Ollama's default is not 1.
    lines += [f"PARAMETER {name} {generation[name]}" for name in _SAMPLING if generation.get(name) is not None]
    (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def frame_of(template: Template, saved: Any) -> Frame:
    """Finds the fixed text that a chat template puts around each turn, for Ollama, or raises `UnusableRow`."""
    if isinstance(saved, dict):
        saved = saved.get("default")
    opening, asking = _around(template, saved, "user")
    _, before_reply, after_reply, _ = _around(template, saved, "user", "assistant", "user")
    # Where a system message has to go into the user's turn, the default one would be added to it.
    source = saved if template.writer.renderer.system.first else None
    before_system, after_system, _ = _around(template, source, "system", "user")
    return Frame(opening, before_system, after_system, before_reply, after_reply, asking)


def _around(template: Template, source: str | None, *roles: str) -> list[str]:
    """Returns the texts that a chat template writes before, between and after messages of these roles."""
    renderer = template.writer.renderer
    messages = renderer.arranged([{"role": role, "content": _SLOT} for role in roles])
    messages = [message | {"content": renderer.content(message["content"])} for message in messages]
    try:
        text = template.tokenizer.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:
        raise UnusableRow(f"it refuses a plain conversation ({first_line(error)})") from None
    leading = "".join(template.tokenizer.convert_ids_to_tokens(template.bos))  # Ollama adds these itself.
    pieces = text.removeprefix(leading).split(_SLOT)
    if len(pieces) != len(roles) + 1:
        raise UnusableRow("it does not write each message once")
    return pieces


def _chat_lines(frame: Frame, system: str | None) -> list[str]:
    lines = [_GO_TEMPLATE.substitute({name: _go_string(text) for name, text in frame._asdict().items()})]
    # The template holds it anyway. This is for the families for which Ollama has a renderer of its own.
    if system and _is_quotable(system) and frame.opening == frame.before_system + system + frame.after_system:
        lines.append(f'SYSTEM """{system}"""')
    return lines


def _is_quotable(text: str) -> bool:
    """Whether text can stand in a Modelfile, which has no escapes and loses unprintable characters."""
    return '"""' not in text and text.replace("\n", "").isprintable()


def _go_string(text: str) -> str:
    """Returns a Go string literal for Ollama, escaped so that it ends neither a template action nor the quoting."""
    characters = []
    for character in text:
        if character == "\n":
            characters.append("\\n")
        elif character in '"\\' or not character.isprintable():
            characters.append(f"\\U{ord(character):08x}")
        else:
            characters.append(character)
    return '"' + "".join(characters) + '"'
