"""One request for a reply: checked and tokenized before any session works on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_origin

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ds4run.api.model import LoadedModel
from ds4run.checks import integer
from ds4run.engine.sampling import Choice, Sampling
from ds4run.errors import InputError
from ds4run.text import ReplyStream
from ds4run.text.chat.harmony import HarmonyStream
from ds4run.text.tools.call_guard import CallGuard, can_guard
from ds4run.text.tools.grammar import Grammar
from ds4run.text.tools.guide import Guide
from ds4run.text.tools.schema_limits import checked_schema
from ds4run.text.tools.toolbox import ToolCall, ToolCallDelta, checked_toolbox

FinishReason = Literal["stop", "length", "tool_calls"]
Stops = str | Sequence[str] | None
Json = Mapping[str, Any]
SchemaLike = Json | type[Any]
ToolLike = Json | Callable[..., Any]

_PIECE_CHARACTERS = 1 << 16
_MAX_OPENING_TOKENS = 6  # of the reasoning markers and line ends with which a prompt may end


@dataclass(frozen=True)
class Chunk:
    """One token of a reply. Its text is empty while a character or a stop string is unfinished."""

    text: str
    token: int | None  # None when there was no room for any
    finish_reason: FinishReason | None = None  # set on the last chunk
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (token, logprob), the likeliest first
    reasoning: str = ""  # in a chat, what the model thinks before its answer; never in `text`
    tool_calls: tuple[ToolCall, ...] = ()  # those that this token completes
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()  # what this token adds to calls


class TooLong(InputError):
    def __init__(self, subject: str, tokens: int, context: int) -> None:
        super().__init__(
            f"{subject} {tokens} tokens; the context holds {context}. "
            "Shorten the input, or raise --context."
        )
        self.tokens, self.context = tokens, context


@dataclass
class Request:
    """`Session.chat` documents the fields."""

    max_tokens: int | None = None
    stop: Stops = None
    json_schema: SchemaLike | None = None
    sampling: Json = field(default_factory=dict)
    think: bool | None = None
    max_reasoning_tokens: int | None = None
    template_variables: Json | None = None
    tools: Sequence[ToolLike] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    answer_start: str = ""  # text that the answer is to continue

    def __post_init__(self) -> None:
        """Turns classes and functions into JSON. Only they pay for the import of pydantic."""
        if isinstance(self.json_schema, type) or get_origin(self.json_schema):
            from ds4run.text.tools.typed import schema_of

            self.json_schema = schema_of(self.json_schema, "json_schema")
        if isinstance(self.tools, list | tuple) and any(map(callable, self.tools)):
            from ds4run.text.tools.typed import tool_of

            self.tools = [
                tool_of(tool, f"tools[{index}]") if callable(tool) else tool
                for index, tool in enumerate(self.tools)
            ]


class Turn:
    """A prompt, and the state of its reply."""

    def __init__(
        self,
        model: LoadedModel,
        ids: ArrayLike,
        request: Request,
        stream: ReplyStream | HarmonyStream,
        grammar: str | None,
        guard: CallGuard | None = None,
    ) -> None:
        self.ids = checked_ids(model, ids)
        require_room(model, len(self.ids), "The prompt has")
        self.limit = model.context - len(self.ids)
        if request.max_tokens is not None:
            self.limit = min(self.limit, integer("max_tokens", request.max_tokens, least=0))
        self.settings = _settings(model, request.sampling)
        self.stream = stream
        self.produced = 0
        self.reasoning_tokens = 0
        self._tokenizer = model.tokenizer
        self._reasoning_limit = self.limit
        if (most := request.max_reasoning_tokens) is not None:
            self._reasoning_limit = integer("max_reasoning_tokens", most, least=0)
        self._guide = Guide(model.tokenizer, grammar) if grammar else None
        self._guard = guard

    @property
    def fork(self) -> int:
        """Where the next turn's prompt will part from this one, if it drops the reasoning."""
        markers = self._tokenizer._vocabulary.reasoning_ids
        last = range(len(self.ids))[-_MAX_OPENING_TOKENS:]
        return next((at for at in last if self.ids[at] in markers), last[-1])

    @property
    def is_free(self) -> bool:
        """Whether `allowed` and `instead_of` will never rule out a token."""
        return not (self._guide or self._guard) and self._reasoning_limit >= self.limit

    def may_go_on(self, history: Sequence[int]) -> bool:
        """After the prompt and these tokens of the reply, unless a stop string has ended it."""
        is_short = len(history) - len(self.ids) < self.limit
        return is_short and history[-1] not in self._tokenizer.end_ids

    def allowed(self) -> NDArray[np.bool_] | None:
        """Which tokens may come next, unless all may."""
        allowed = self._guide.allowed() if self._guide else None
        if self.stream.is_reasoning and self.reasoning_tokens >= self._reasoning_limit:
            end = self.stream.reasoning_end
            if allowed is None or allowed[end]:  # a grammar first finishes its character
                allowed = np.zeros(self._tokenizer.vocab_size, np.bool_)
                allowed[end] = True
        return allowed

    def instead_of(self, token: int) -> NDArray[np.bool_] | None:
        """The tokens to choose from, if this one would spoil a tool call."""
        return self._guard.instead_of(token) if self._guard else None

    def take(self, choice: Choice) -> Chunk:
        stream, answer = self.stream, self.stream.answer
        self.produced += 1
        self.reasoning_tokens += stream.is_reasoning
        earlier_calls = len(answer.calls)
        ended = choice.token in self._tokenizer.end_ids
        if self._guide and not ended:
            self._guide.push(choice.token)
        reasoning, text = ("", "") if ended else stream.push(choice.token)
        if self._guard and not ended:
            self._guard.push(choice.token)

        reason: FinishReason | None = None
        if ended or answer.stopped or self.produced == self.limit:
            last_reasoning, last_text = stream.finish(is_cut_off=not ended)
            reasoning, text = reasoning + last_reasoning, text + last_text
            reason = "length"
            if ended or answer.stopped:
                reason = "tool_calls" if answer.calls else "stop"
        calls = tuple(answer.calls[earlier_calls:])
        deltas, answer.deltas = tuple(answer.deltas), []
        return Chunk(
            text,
            choice.token,
            reason,
            choice.logprob,
            choice.top_logprobs,
            reasoning,
            calls,
            deltas,
        )


def text_turn(
    model: LoadedModel, prompt: str | Sequence[int], request: Request, special: bool = False
) -> Turn:
    tokenizer = model.tokenizer
    if isinstance(prompt, str):
        refuse_if_far_too_long(model, prompt)
        prompt = tokenizer.encode_prompt(prompt, special)
    grammar = None
    if request.json_schema is not None:
        schema = checked_schema(request.json_schema, "json_schema")
        grammar = Grammar(tokenizer, None, schema).with_markers(None, False, False)
    stream = ReplyStream(tokenizer, (), request.stop, split_reasoning=False)
    return Turn(model, prompt, request, stream, grammar)


def chat_turn(model: LoadedModel, messages: Sequence[Json], request: Request) -> Turn:
    template, tokenizer = model.template, model.tokenizer
    toolbox = checked_toolbox(request.tools, request.tool_choice, request.parallel_tool_calls)
    schema = request.json_schema
    schema = None if schema is None else checked_schema(schema, "json_schema")
    variables = dict(request.template_variables or {})
    if "think" in variables:
        raise InputError("A template variable is named 'think'. Choose another name.")
    if toolbox.tools:
        template.require_tools()
        if toolbox.callable or template.can_forbid_calls:  # kept if possible, for the prefix's sake
            variables["tools"] = [tool.for_template() for tool in toolbox.tools.values()]

    refuse_if_far_too_long(model, template.render(messages, think=request.think, **variables))
    ids = template.encode(messages, think=request.think, **variables)
    stream = template.reply_stream(ids, request.stop, toolbox)
    may_think = isinstance(stream, HarmonyStream) or stream.is_reasoning or stream.may_reason
    thinks = may_think and request.think is not False and not request.answer_start
    request = replace(request, sampling=model.with_chat_advice(request.sampling, thinks))
    is_guided = schema is not None or toolbox.needs_grammar
    if request.answer_start:
        if is_guided:
            raise InputError(
                "An answer that is already begun cannot be held to a schema or a choice of tools. "
                "Remove the last message, or those."
            )
        refuse_if_far_too_long(model, request.answer_start)
        ids += stream.begin_answer() + tokenizer.encode(request.answer_start)

    grammar = guard = None
    if is_guided and isinstance(stream, HarmonyStream):
        grammar = Grammar(tokenizer, toolbox, schema).with_channels()
    elif is_guided and isinstance(stream, ReplyStream):
        stream.ignore_calls_in_reasoning()
        form = template.call_format if toolbox.tools else None
        may_reason = stream.may_reason and request.think is not False
        grammar = Grammar(tokenizer, toolbox, schema).with_markers(
            form, stream.is_reasoning, may_reason
        )
    elif toolbox.callable and can_guard(tokenizer):
        guard = CallGuard(tokenizer, toolbox, template.call_format, stream)
    return Turn(model, ids, request, stream, grammar, guard)


def checked_ids(model: LoadedModel, ids: ArrayLike) -> list[int]:
    try:
        array = np.asarray(ids)
    except ValueError:
        array = np.asarray(None)
    if array.size == 0:
        raise InputError("The prompt is empty. Give at least one token.")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError("Token ids must be a flat list of integers. Use tokenizer.encode(text).")
    checked: list[int] = array.tolist()
    size = model.tokenizer.vocab_size
    if min(checked) < 0 or max(checked) >= size:
        outside = next(token for token in checked if not 0 <= token < size)
        raise InputError(f"There is no token {outside}; ids run from 0 to {size - 1}.")
    return checked


def require_room(model: LoadedModel, tokens: int, subject: str) -> None:
    if tokens > model.context:
        raise TooLong(subject, tokens, model.context)


def _settings(model: LoadedModel, sampling: Json) -> Sampling:
    known = [each.name for each in fields(Sampling)]
    if unknown := sorted(sampling.keys() - known):
        raise InputError(f"There is no option {unknown[0]}. Sampling takes {', '.join(known)}.")
    given = {name: value for name, value in sampling.items() if value is not None}
    settings = Sampling(**model.sampling | given)
    settings.require_vocabulary(model.tokenizer.vocab_size)
    return settings


def refuse_if_far_too_long(model: LoadedModel, text: str) -> None:
    """Megabytes take seconds to tokenize, so this counts piece by piece and stops early.

    Each cut may add a few tokens, so it leaves anything below twice the context to the exact count.
    """
    counted = 0
    for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        counted += len(model.tokenizer.encode(text[end - _PIECE_CHARACTERS : end], special=True))
        if counted > 2 * model.context:
            estimate = counted * len(text) // end
            require_room(model, round(estimate, 2 - len(str(estimate))), "The prompt has about")
