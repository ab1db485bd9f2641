"""Turns an example into the chat messages that a template renders."""

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template.render import IMAGE
from surefoot.groups import Example, Message, Reply


def messages_of(example: Example) -> list[Message]:
    """Returns the prompt as chat messages. Images that have no tags go at the start of the first user turn."""
    prompt = example.prompt or ""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = list(prompt)
    if not example.images:
        return messages
    tags = sum(message["content"].count("<image>") for message in messages)
    if tags not in (0, len(example.images)):
        raise UnusableRow(f"its prompt has {tags} <image> tags for {len(example.images)} images")
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    marked = []
    for message in messages:
        content = message["content"].replace("<image>", IMAGE)
        if message is first and not tags:
            content = IMAGE * len(example.images) + content
        marked.append(message | {"content": content})
    return marked


def conversation_of(example: Example, reply: Reply) -> list[Message]:
    prompt = messages_of(example)
    turns = reply.turns
    if example.prefilled:
        prefill = prompt.pop()
        turns[0] = prefill | turns[0] | {"content": prefill["content"] + turns[0]["content"]}
    return prompt + turns
