"""Arranges a conversation's turns so that a chat template, which goes by their order, shows what they mean."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.data.rows.messages import UnusableRow
from surefoot.groups import Message


@dataclass
class _Call:
    turn: int
    """The index of the message that makes the call."""
    given_id: str | None
    call: Message
    result: int | None = None
    """The index of the message that answers the call."""


def with_call_ids(messages: list[Message], any_call_id: bool) -> list[Message]:
    """Gives each tool call in a chat an id, and puts its result after its turn, in call order, with its id and name."""
    calls = _calls_in(messages, any_call_id)
    if not calls:
        return messages
    _match_results(messages, calls)
    moved = {call.result for call in calls}
    linked = []
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            own = [call for call in calls if call.turn == index]
            linked.append(message | {"tool_calls": [call.call for call in own]})
            linked += _results_of(own, messages)
        elif index not in moved:
            linked.append(message)
    return linked


def _calls_in(messages: list[Message], any_call_id: bool) -> list[_Call]:
    calls: list[_Call] = []
    for index, message in enumerate(messages):
        for call in message.get("tool_calls") or ():
            call_id = call.get("id")
            if not (call_id and (any_call_id or re.fullmatch("[A-Za-z0-9]{9}", str(call_id)))):
                call_id = f"call{len(calls) + 1:05d}"
            calls.append(_Call(index, _as_id(call.get("id")), {"type": "function", **call, "id": call_id}))
    return calls


def _as_id(value: object) -> str | None:
    return None if value is None else str(value)


def _match_results(messages: list[Message], calls: list[_Call]) -> None:
    """Matches tool results to calls by id, then by tool name, then by order. Only an id reaches an earlier turn."""

    def by_id(result: Message, call: _Call, turn: int) -> bool:
        return call.given_id is not None and call.given_id == _as_id(result.get("tool_call_id"))

    def by_name(result: Message, call: _Call, turn: int) -> bool:
        return call.turn == turn and call.call["function"]["name"] == result.get("name")

    def by_order(result: Message, call: _Call, turn: int) -> bool:
        return call.turn == turn

    unmatched = {}  # The index of each result, with that of the last turn before it that makes calls.
    turn = -1
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            turn = index
        elif message["role"] == "tool":
            unmatched[index] = turn
    open_calls = sorted(calls, key=lambda call: -call.turn)  # Some logs use the same ids in every turn.
    rules: list[Callable[[Message, _Call, int], bool]] = [by_id, by_name, by_order]
    for matches in rules:
        for index, turn in list(unmatched.items()):
            call = next(
                (each for each in open_calls if each.turn <= turn and matches(messages[index], each, turn)), None
            )
            if call:
                call.result = index
                open_calls.remove(call)
                del unmatched[index]


def _results_of(calls: list[_Call], messages: list[Message]) -> list[Message]:
    """Returns the tool calls' result messages in order, with an empty one for an unanswered call before the last."""
    answered = max((place for place, call in enumerate(calls, 1) if call.result is not None), default=0)
    results = []
    for call in calls[:answered]:
        result = {"role": "tool", "content": ""}
        if call.result is not None:
            result = messages[call.result]
        results.append({"name": call.call["function"]["name"], **result, "tool_call_id": call.call["id"]})
    return results


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Splits parallel tool calls into a chat turn each, followed by its result. Results must be in call order."""
    single = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            single.append(message)
            continue
        results = messages[index : index + len(calls)]
        if [result["role"] for result in results] != ["tool"] * len(calls):
            raise UnusableRow("a turn has several calls without results, and the chat template takes one at a time")
        for call, result in zip(calls, results, strict=True):
            single += [message | {"tool_calls": [call]}, result]
            message = {"role": "assistant", "content": "", "train": message.get("train", True)}
        index += len(calls)
    return single


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins all system messages into one, which comes first."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def with_system_as_user(messages: list[Message]) -> list[Message]:
    """Moves the text of a leading system message to the start of the user's first turn."""
    system, *others = messages
    if not others or others[0]["role"] != "user":
        return [system | {"role": "user"}, *others]
    content = "\n\n".join(filter(None, [system["content"], others[0]["content"]]))
    return [others[0] | {"content": content}, *others[1:]]
