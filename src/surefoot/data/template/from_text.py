"""Turns the `template` setting into a chat template, which is then saved with the model."""

import json
import re

PLAIN = "{prompt}{response}"
DIALOGUE = "User: {prompt}\n\nAssistant: {response}"
COLUMNS_VARIABLE = "row_columns"
"""The template variable that holds the row's columns."""

_FIELD = re.compile(r"\{([^\W\d][\w -]*)\}")
_FIELD_IN_JINJA = re.compile(rf'{COLUMNS_VARIABLE}\|default\({{}}\)\)\.get\("([\w -]+)"')


def as_jinja(text: str, bos: str, closes: bool) -> str:
    """Converts a `{prompt}`/`{response}` format to a Jinja chat template. With `closes`, replies get an end token."""
    opening, rest = text.split("{prompt}", 1)
    between, after = rest.split("{response}", 1)
    # The space before a reply belongs to its first token, so the prompt must not end in it.
    asking = between.rstrip(" ")
    space = between[len(asking) :]
    parts = [
        "{{ " + _quoted(bos) + " }}" if bos else "",
        "{% for message in messages %}{% if message.role == 'system' %}{{ message.content ~ '\\n\\n' }}",
        "{% elif message.role == 'assistant' %}",
        "{{ " + f"{_quoted(space)} ~ message.content ~ {_expression(after)}" + " }}",
        "{{ eos_token }}" if closes else "",
        "{% else %}",
        "{{ " + f"{_expression(opening)} ~ message.content ~ {_expression(asking)}" + " }}",
        "{% endif %}{% endfor %}",
    ]
    return "".join(parts)


def fields_of(source: str) -> list[str]:
    """Returns the data columns that a Jinja chat template, converted from the `template` setting, refers to."""
    return _FIELD_IN_JINJA.findall(source)


def _expression(text: str) -> str:
    """Converts text to a Jinja expression. A name in braces that is no column stays, as in `\\boxed{x}`."""
    terms = []
    for index, piece in enumerate(_FIELD.split(text)):
        if index % 2:
            terms.append(f"({COLUMNS_VARIABLE}|default({{}})).get({_quoted(piece)}, {_quoted('{' + piece + '}')})")
        else:
            terms.append(_quoted(piece))
    return " ~ ".join(terms)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
