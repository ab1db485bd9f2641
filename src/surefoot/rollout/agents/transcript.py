"""An episode's calls as conversations that a person can read, with where and why each forks."""

from collections.abc import Sequence
from os.path import commonprefix

from surefoot.data.template.render import IMAGE
from surefoot.groups import Message
from surefoot.rollout.server.chat import Call
from surefoot.rollout.server.conversation import Conversation, meaning

_QUOTED_CHARACTERS = 40


def transcript(calls: Sequence[Call]) -> tuple[Message, ...]:
    """Lists each message of an agent's episode once, branch by branch. A branch's first says why, under `fork`."""
    branches: list[list[Message]] = []
    branch_ending_in: dict[bytes, list[Message]] = {}
    holders: dict[bytes, tuple[int, Conversation]] = {}  # The latest call with each prefix, and its reply.
    for number, call in enumerate(calls, 1):
        for choice, reply in enumerate(call.replies):
            conversation = call.conversation.followed_by(reply)
            digests = conversation.digests
            shared = sum(digest in holders for digest in digests[:-1])
            new_messages = conversation.messages[shared:]
            if number > 1 and choice == 0 and not call.prompt.continues:
                earlier = (number - 1, calls[number - 2].conversation)
                if shared:
                    earlier = holders[digests[shared - 1]]
                reason = _why_it_forks(call.conversation, shared, *earlier)
                new_messages[0] = new_messages[0] | {"fork": f"call {number} {reason}"}
            branch = []
            if shared:
                branch = branch_ending_in.pop(digests[shared - 1], [])
            if not branch:
                branches.append(branch)
            branch += new_messages
            branch_ending_in[digests[-1]] = branch
            holders |= dict.fromkeys(digests, (number, conversation))
    return tuple(_readable(message) for branch in branches for message in branch)


def _readable(message: Message) -> Message:
    return message | {"content": message["content"].replace(IMAGE, "<image>")}


def _why_it_forks(conversation: Conversation, shared: int, earlier_number: int, earlier: Conversation) -> str:
    """Explains why an agent's model call branches off an earlier one after their first `shared` messages."""
    messages = conversation.messages
    other = f"call {earlier_number}"
    if shared == len(messages):
        return f"asks again what {other} asked"
    if shared == len(earlier.messages):
        if any(message["role"] == "assistant" for message in messages[shared:]):
            return f"adds to {other} a reply that the model did not write"
        if any("reasoning_content" in message for message in messages):
            return f"continues {other}, but the chat template leaves out earlier reasoning"
        return f"continues {other}, but its last reply has to be written anew by the chat template"

    place = f"message {shared + 1} ({messages[shared]['role']})"
    now = meaning(messages[shared])
    before = meaning(earlier.messages[shared])
    if now == before and conversation.tools != earlier.tools:
        return f"offers other tools than {other}"
    if now == before and conversation.variables == earlier.variables:
        return f"has another image in {place} than {other}"
    if now == before:
        return f"has other chat_template_kwargs than {other}"
    name = next(name for name in now if now[name] != before.get(name))
    if name == "role":
        return f"has {place} where {other} had a message of the role {before['role']}"
    if not now[name]:
        return f"drops the {name} of {place}, which {other} had"
    alike = commonprefix([str(now[name]), str(before[name])])  # noqa: RUF071
    start = max(0, len(alike) - _QUOTED_CHARACTERS // 4)
    quoted = slice(start, start + _QUOTED_CHARACTERS)
    return f"has {str(now[name])[quoted]!r} in the {name} of {place}, where {other} had {str(before[name])[quoted]!r}"
