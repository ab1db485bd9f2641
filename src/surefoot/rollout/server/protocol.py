"""The requests of the chat completions API, and the errors and stream events that all routes share."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError

R = TypeVar("R", bound=BaseModel)
Json = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]

MAX_CHOICES = 128
MAX_STOP_STRINGS = 16
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "inference_geo"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "context_management"),
}
_NEUTRAL = {"repetition_penalty": 1, "best_of": 1, "modalities": ["text"], "verbosity": "medium"}
"""The values that ask for nothing. Any other parameter asks for nothing if it is null, 0, false or empty."""

_StopString = Annotated[str, Field(max_length=1000)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> Json:
        kind = "invalid_request_error"
        if self.status >= 500:
            kind = "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def context_is_full(limit: int, found: str) -> ApiError:
    """Returns OpenAI's context length error, which frameworks recognise by its code or by its first words."""
    message = (
        f"This model's maximum context length is {limit} tokens. The messages have {found} tokens, which leaves no "
        "room for a reply. Shorten them, or raise limits.tokens if the model allows."
    )
    return ApiError(400, message, "context_length_exceeded", "messages")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class SamplingRequest(BaseModel):
    """What chat and text completions both take."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: _StopString | Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: int | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if isinstance(self.stop, list):
            return tuple(filter(None, self.stop))
        return tuple(filter(None, [self.stop]))

    def refuse_unsupported(self) -> None:
        """Refuses any other parameter that asks for something, since the reply would not be the one asked for."""
        for name, value in (self.model_extra or {}).items():
            if value and value != _NEUTRAL.get(name) and name not in _WITHOUT_EFFECT:
                message = f"This server cannot honour {name[:60]!r}. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", name[:60])


class ChatRequest(SamplingRequest):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def template_variables(self) -> Json:
        variables = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort:
            variables.setdefault("reasoning_effort", self.reasoning_effort)
        return variables

    @property
    def answer_schema(self) -> Json | None:
        """The JSON schema that the answer must follow, or None for free text."""
        form = self.response_format or {"type": "text"}
        if form.get("type") == "text":
            return None
        if form.get("type") == "json_object":
            return {"type": "object"}
        described = form.get("json_schema", form)  # The Responses API has the schema one level higher.
        schema = described.get("schema", {}) if isinstance(described, dict) else None
        if form.get("type") == "json_schema" and isinstance(schema, dict):
            return schema
        message = "response_format must have the type text, json_object, or json_schema with a schema."
        raise ApiError(400, message, "invalid_value", "response_format")


def parse_body(kind: type[R], body: bytes | Json) -> R:
    try:
        if isinstance(body, bytes):
            return kind.model_validate_json(body)
        return kind.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise ApiError(400, f"The body is not a JSON object: {problem['msg']}.") from None
        name = str(problem["loc"][0])
        raise ApiError(400, f"{name}: {problem['msg']}.", "invalid_value", name) from None


def server_sent_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
