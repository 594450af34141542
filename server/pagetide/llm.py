"""Offline generation: the engine runs in the caller's process, with no server."""

import gc
import logging
import operator
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pagetide.config import options
from pagetide.config.engine import EngineConfig
from pagetide.config.text import TextConfig
from pagetide.engine.core import Engine
from pagetide.errors import InvalidRequestError
from pagetide.inputs.chat import ChatOptions
from pagetide.inputs.chat_template import Message
from pagetide.inputs.model_files import prepare_model_directory
from pagetide.inputs.processor import InputProcessor, Prompt, TextAssets
from pagetide.outputs.chat_parser import ChatOutputSpec
from pagetide.outputs.processor import Choice
from pagetide.outputs.request_output import RequestOutput
from pagetide.sampling_params import SamplingParams

PromptLike = str | Sequence[int] | Mapping[str, Any]
ParamsLike = SamplingParams | Sequence[SamplingParams] | None

_GC_THRESHOLD = 100_000

logger = logging.getLogger(__name__)


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """A batch's objects live until it ends, so collections would only traverse them and torch's objects."""
    original, *_ = gc.get_threshold()
    if not 0 < original < _GC_THRESHOLD:  # GC is disabled, or the threshold is already high.
        yield
        return
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(original)


class LLM:
    """A loaded model. It takes the engine and text flags of `pagetide serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        if unknown := arguments.keys() - options.list_option_names(EngineConfig, TextConfig):
            raise TypeError(f"LLM does not support {', '.join(sorted(unknown))}.")
        paths = {
            name: os.fspath(value) for name, value in arguments.items() if isinstance(value, os.PathLike)
        }
        values = arguments | paths | {"model": os.fspath(model)}
        config = options.build_config(EngineConfig, values)
        text_config = options.build_config(TextConfig, values)
        model_directory = prepare_model_directory(config)
        text = TextAssets(model_directory, text_config, config.download_dir)
        self._engine = Engine(replace(config, model=str(model_directory)))
        self._input_processor = InputProcessor(text, config, self._engine.info)
        self._engine_lock = threading.Lock()

    @_raise_gc_threshold()
    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Return one result for each prompt, in order. `use_tqdm=False` hides the progress bar."""
        prompt_list = _normalize_prompts(prompts)
        params = _broadcast_params(sampling_params, len(prompt_list))
        if priority is not None:
            if len(priority) != len(prompt_list):
                raise InvalidRequestError(
                    f"There are {len(prompt_list)} prompts but {len(priority)} priorities."
                )
            params = [
                prompt_params.model_copy(update={"priority": int(value)})
                for prompt_params, value in zip(params, priority, strict=True)
            ]
        return self._generate_outputs([(prompt, None) for prompt in prompt_list], params, use_tqdm)

    @_raise_gc_threshold()
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Return one result for each conversation, in order."""
        conversations: Sequence[Any] = (
            [messages] if messages and isinstance(messages[0], Mapping) else messages
        )
        chat_options = ChatOptions.model_validate(
            {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "chat_template_kwargs": chat_template_kwargs or {},
                "tools": tools or [],
                "tool_choice": tool_choice,
                "parallel_tool_calls": parallel_tool_calls,
            }
        )
        chat, prompts = self._input_processor.text.chat, []
        for index, conversation in enumerate(conversations):
            with _label_errors(index):
                if not isinstance(conversation, Sequence):
                    raise InvalidRequestError(
                        f"A conversation must be a list of messages, not {conversation!r:.80}.", "messages"
                    )
                prompt = chat.render_prompt(conversation, chat_options)
            prompts.append((prompt, chat.build_output_spec(conversation, chat_options, prompt)))
        return self._generate_outputs(prompts, _broadcast_params(sampling_params, len(prompts)), use_tqdm)

    def _generate_outputs(
        self,
        prompts: Sequence[tuple[Prompt, ChatOutputSpec | None]],
        params: Sequence[SamplingParams],
        show_progress: bool,
    ) -> list[RequestOutput]:
        # Validate every prompt before running any, so that an invalid one wastes no work.
        groups = []
        for index, ((prompt, spec), prompt_params) in enumerate(zip(prompts, params, strict=True)):
            with _label_errors(index):
                if not isinstance(prompt_params, SamplingParams):
                    raise InvalidRequestError(f"Expected SamplingParams, not {prompt_params!r:.80}.")
                groups.append(
                    self._input_processor.prepare_choices(
                        [prompt], prompt_params, spec, add_special_tokens=spec is None
                    )
                )
        with self._engine_lock:
            self._run_engine([choice for group in groups for choice in group], show_progress)
        results = [
            RequestOutput.from_choices(prompt, group)
            for (prompt, _), group in zip(prompts, groups, strict=True)
        ]
        if failed := [index for index, result in enumerate(results) if result.error]:
            logger.warning(
                "%d of %d prompts failed, and their results have `error` set. Prompt %d: %s",
                *(len(failed), len(results), failed[0], results[failed[0]].error),
            )
        return results

    def _run_engine(self, choices: list[Choice], show_progress: bool) -> None:
        unfinished = {choice.sequence.id: choice for choice in choices}
        num_tokens = 0
        with _create_progress_bar(show_progress) as progress, _defer_interrupt() as interrupted:
            task = progress.add_task("Generating", total=len(choices), rate=0)
            try:
                for choice in choices:
                    self._engine.add_sequence(choice.sequence)
                while unfinished and not interrupted.is_set():
                    num_tokens += self._run_step(unfinished)
                    rate = num_tokens / (progress.tasks[0].elapsed or 1)
                    progress.update(task, completed=len(choices) - len(unfinished), rate=rate)
            finally:
                for sequence_id in unfinished:
                    self._engine.abort_sequence(sequence_id)

    def _run_step(self, unfinished: dict[int, Choice]) -> int:
        """Return the number of generated tokens."""
        outputs = self._engine.step().outputs
        for output in outputs:
            choice = unfinished[output.id]
            choice.add_output(output)
            if choice.finish_reason:
                del unfinished[output.id]
                self._engine.abort_sequence(output.id)
        return sum(len(output.token_ids) for output in outputs)


@contextmanager
def _label_errors(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Prompt {index}: {error}", error.param) from None


def _broadcast_params(params: ParamsLike, count: int) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise InvalidRequestError(f"There are {count} prompts but {len(params)} SamplingParams.")
    return params


def _normalize_prompts(prompts: Any) -> list[Prompt]:
    prompt_list: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    if prompt_list and isinstance(prompt_list[0], Integral):
        prompt_list = [prompt_list]
    for index, prompt in enumerate(prompt_list):
        with _label_errors(index):
            prompt_list[index] = _normalize_prompt(prompt)
    return prompt_list


def _normalize_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
        (prompt,) = prompt.values()
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, bytes):  # Bytes would be accepted as token ids.
        with suppress(TypeError):
            return [operator.index(token_id) for token_id in prompt]
    raise InvalidRequestError(f"A prompt must be text or token ids, not {prompt!r:.80}.", "prompt")


def _create_progress_bar(show: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[rate]:.0f} tokens/s"),
        console=Console(stderr=True),
        refresh_per_second=2,  # Rendering holds the GIL, which the engine needs
        redirect_stdout=False,
        disable=not show,
    )


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Defer SIGINT until the block ends: during a step, it would leave the engine's state inconsistent."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
