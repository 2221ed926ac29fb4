"""`Engine` and `Session`, which make each other. They check arguments and pass them on."""

import os
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ds4run.api.context import Context
from ds4run.api.many import reply_to_all
from ds4run.api.model import LoadedModel, ModelName
from ds4run.api.reply import Reply, joined
from ds4run.api.turn import (
    Chunk,
    Json,
    Request,
    SchemaLike,
    Stops,
    ToolLike,
    Turn,
    chat_turn,
    checked_ids,
    text_turn,
)
from ds4run.engine.memory_plan import MemoryPlan
from ds4run.engine.options import Options
from ds4run.engine.stats import Stats
from ds4run.errors import InputError
from ds4run.progress import Progress, silent

_CHAT_ARGUMENTS = {each.name for each in fields(Request)} - {"sampling", "answer_start"}


def chat_request(max_tokens: int | None, options: Mapping[str, Any]) -> Request:
    named = {name: value for name, value in options.items() if name in _CHAT_ARGUMENTS}
    sampling = {name: value for name, value in options.items() if name not in named}
    return Request(max_tokens, sampling=sampling, **named)


class Engine:
    """Loads a model onto a device. Its sessions share steps when threads use them at once.

    Args:
        model: a path, a catalogue name or `hf:owner/repo[:quant]`. None is the default model.
        device: `auto`, `rocm`, `cuda` or `cpu`. A GPU may have an index, as in `rocm:1`.
            A list such as `rocm:0,rocm:1` makes each a stage, with a range of the layers.
        context: the most tokens that a session holds, or `auto`.
        expert_cache: the memory that experts may take on the device: `auto`, a number of bytes,
            or text such as `12GiB` or `25%` (of all routed experts).
        threads: for the CPU. The default is one for each core.
        precise: use float activations throughout, and no matrix cores.
        batch_size: the tokens in one pass over a prompt.
        sessions: how many full contexts to leave room for. More sessions share that room.
        kv_type: `f16`, or `q8_0` for a KV cache of about half the size.
        host_cache: the RAM that experts may take, in the units of `expert_cache`.
        max_device_memory: the most to allocate on the device in all. A share is of what is free.
        deterministic: keep logits the same to the bit at every size of the caches, and whatever
            other sessions do. The CPU then computes none of a GPU's misses.
        pin_file: whether a GPU reads the file's own pages, in place of a pinned copy. None does so
            on CUDA, for a file in RAM that would not fit there twice.
        rope_scale: stretches the model's longest context by this factor, with YaRN.
        yarn_orig_ctx: the context that is stretched. None is the one that the file gives.
        draft: the drafter for speculative decoding, which never changes a reply: `auto`, `lookup`,
            `mtp`, `none`, or a file of draft layers or a smaller model, named as `model` is.
        split: the layers of each stage, as counts or proportions: `30,18` or `[3, 1]`. None leaves
            them to the memory plan.
        ray: `auto` or the address of a Ray cluster, whose actors the stages then are.
        progress: called with (job, done, total) during downloads, loading and long prompts.
    """

    def __init__(
        self,
        model: ModelName = None,
        device: str = "auto",
        context: int | str = "auto",
        expert_cache: int | str = "auto",
        *,
        threads: int | None = None,
        precise: bool = False,
        batch_size: int | None = None,
        sessions: int = 1,
        kv_type: str = "f16",
        host_cache: int | str = "auto",
        max_device_memory: int | str = "auto",
        deterministic: bool = False,
        pin_file: bool | None = None,
        rope_scale: float | None = None,
        yarn_orig_ctx: int | None = None,
        draft: str | os.PathLike[str] = "auto",
        split: str | Sequence[float] | None = None,
        ray: str | None = None,
        progress: Progress = silent,
    ) -> None:
        options = Options(
            device=device,
            context=context,
            expert_cache=expert_cache,
            threads=threads,
            precise=precise,
            batch_size=batch_size,
            sessions=sessions,
            kv_type=kv_type,
            host_cache=host_cache,
            max_device_memory=max_device_memory,
            deterministic=deterministic,
            pin_file=pin_file,
            rope_scale=rope_scale,
            yarn_orig_ctx=yarn_orig_ctx,
            draft=draft,
            split=split,
            ray=ray,
        )
        self._model = LoadedModel(model, options, progress)
        self.path = self._model.path
        self.tokenizer = self._model.tokenizer

    @property
    def device(self) -> str:
        """The device in use, such as `rocm:0`, or those of the stages with commas between them."""
        return self._model.plan.device

    @property
    def device_description(self) -> str:
        return self._model.runner.description

    @property
    def plan(self) -> MemoryPlan:
        return self._model.plan

    @property
    def peak_device_memory(self) -> int:
        """The most bytes allocated at once. On the CPU this leaves out the mapped file."""
        return self._model.runner.peak_memory

    def session(self) -> "Session":
        """A new, empty context on this model."""
        return Session(self)

    def chat_many(
        self, conversations: Sequence[Sequence[Json]], max_tokens: int | None = None, **options: Any
    ) -> list[Reply]:
        """The reply to each conversation, in order. The options are those of `Session.chat`.

        All are checked before any is begun, and then they share steps.
        """
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise InputError("conversations must be a list, with a list of messages for each.")
        self._model.worker.require_open()
        request, turns = chat_request(max_tokens, options), []
        for index, messages in enumerate(conversations):
            try:
                turns.append(chat_turn(self._model, messages, request))
            except InputError as error:
                raise InputError(f"conversations[{index}]: {error}") from None
        schema = options.get("json_schema")
        return [joined(chunks, schema) for chunks in reply_to_all(self._model, turns)]

    def close(self) -> None:
        """Frees the model, and closes its sessions. A call that is running raises `InputError`."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def loaded_model(engine: Engine) -> LoadedModel:
    """For ds4run's own measurements."""
    return engine._model


class Session:
    """One context, for one thread at a time.

    Given an `Engine`, it shares that engine's model. Otherwise it loads its own, with the
    arguments that `Engine` documents.
    """

    def __init__(self, model: ModelName | Engine = None, *args: Any, **options: Any) -> None:
        if isinstance(model, Engine) and (args or options):
            raise InputError("An Engine is already loaded, so its session takes no other options.")
        self.engine = model if isinstance(model, Engine) else Engine(model, *args, **options)
        self.tokenizer = self.engine.tokenizer
        self._owns_engine = self.engine is not model
        self._context = Context(self.engine._model)

    @property
    def context(self) -> int:
        """The most tokens that the session holds: prompt and reply together."""
        return self._context.model.context

    @property
    def tokens(self) -> tuple[int, ...]:
        """What the context holds now."""
        return tuple(self._context.tokens)

    @property
    def stats(self) -> Stats:
        """The totals so far, as a copy. Subtract two for what happened between them."""
        return self._context.stats()

    def chat(
        self,
        messages: Sequence[Json],
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        think: bool | None = None,
        max_reasoning_tokens: int | None = None,
        template_variables: Json | None = None,
        tools: Sequence[ToolLike] | None = None,
        tool_choice: str | Json = "auto",
        parallel_tool_calls: bool = True,
        json_schema: SchemaLike | None = None,
        **sampling: Any,
    ) -> Iterator[Chunk]:
        """The reply to a whole conversation. The other arguments are those of `generate`.

        `think` turns a model's reasoning on or off. None leaves it at that model's default. After
        `max_reasoning_tokens` the reasoning is closed, and the model answers.

        Each of `tools` is a function with type hints and a docstring, or a dict with a name, a
        description and a JSON schema of its parameters.
        `tool_choice` is auto, none, required, or `{"name": ...}`.
        """
        request = Request(
            max_tokens=max_tokens,
            stop=stop,
            json_schema=json_schema,
            sampling=sampling,
            think=think,
            max_reasoning_tokens=max_reasoning_tokens,
            template_variables=template_variables,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self._context.reply(chat_turn(self._context.model, messages, request))

    def reply(
        self, messages: Sequence[Json], max_tokens: int | None = None, **options: Any
    ) -> Reply:
        """The whole reply to a conversation. The options are those of `chat`."""
        chunks = list(self.chat(messages, max_tokens, **options))
        return joined(chunks, options.get("json_schema"))

    def achat(
        self, messages: Sequence[Json], max_tokens: int | None = None, **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        """`chat` for `async for`. Leaving the loop, or cancelling its task, stops the work.

        The arguments are checked when the first chunk is awaited.
        """
        from ds4run.api.awaiting import awaited_reply  # asyncio is slow to import

        def prepare() -> Turn:
            return chat_turn(self._context.model, messages, chat_request(max_tokens, options))

        return awaited_reply(self._context, prepare)

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        json_schema: SchemaLike | None = None,
        special: bool = False,
        **sampling: Any,
    ) -> Iterator[Chunk]:
        """Continues a whole prompt, reusing whatever prefix of it the context holds.

        Text is taken as text, after a BOS if the model wants one; ids are taken as they are.
        With `special`, control tokens in the text are parsed.
        `sampling` may set temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n,
        presence_penalty, frequency_penalty, logit_bias (token id to bias), seed and logprobs
        (how many alternatives to list). None, like absence, means the default.
        With `json_schema`, a dict or a pydantic class, the reply is JSON that fits it.
        """
        request = Request(max_tokens, stop, json_schema, sampling)
        return self._context.reply(text_turn(self._context.model, prompt, request, special))

    def eval(self, ids: ArrayLike, all_logits: bool = False) -> NDArray[np.float32]:
        """Appends tokens to the context. Returns the last one's logits, or a row for each."""
        return self._context.eval(checked_ids(self._context.model, ids), all_logits)

    def reset(self) -> None:
        """Forgets the context, and keeps the weights and the expert cache."""
        self._context.cut(0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the context to a file, which only its owner can read. `load` takes it up again."""
        self._context.save(Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the context by a saved one. If the file is refused, the context is as it was."""
        self._context.load(Path(path))

    def close(self) -> None:
        """Any thread may call it. A call that is running then raises `InputError`."""
        self._context.close()
        if self._owns_engine:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
