"""Validates and preprocesses request bodies without blocking the event loop, which serves every stream."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import ValidationError

from pagetide.api.dialect import RequestBody
from pagetide.errors import InvalidRequestError
from pagetide.http.errors import ApiError
from pagetide.http.requests import check_model
from pagetide.inputs.json_input import read_json

_NUM_THREADS = 4  # Also limits how many bodies are decoded, or grammars compiled, at once.
_LARGE_BODY_BYTES = 16 * 1024  # A larger body takes milliseconds to tokenize.


class RequestParser:
    def __init__(self, model_names: Sequence[str]) -> None:
        self.num_pending = 0  # Bodies that are in a thread, or queued for one.
        self._model_names = model_names
        # Separate pools, so that expensive grammars do not delay requests that have none.
        self._text_pool = ThreadPoolExecutor(_NUM_THREADS, "text")
        self._grammar_pool = ThreadPoolExecutor(_NUM_THREADS, "grammar")

    async def parse[Body: RequestBody, Result](
        self, raw_body: bytes, body_type: type[Body], preprocess: Callable[[Body], Result]
    ) -> tuple[Body, Result]:
        """Return the validated body and `preprocess(body)`. Each runs in a thread unless it is cheap."""
        validate = partial(self._validate_body, raw_body, body_type)
        is_large = len(raw_body) > _LARGE_BODY_BYTES
        body = await self._run_in_pool(self._text_pool, validate) if is_large else validate()
        if body.may_need_grammar:
            return body, await self._run_in_pool(self._grammar_pool, partial(preprocess, body))
        if is_large or not body.is_cheap:
            return body, await self._run_in_pool(self._text_pool, partial(preprocess, body))
        return body, preprocess(body)

    async def _run_in_pool[Result](self, pool: ThreadPoolExecutor, function: Callable[[], Result]) -> Result:
        self.num_pending += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, function)
        finally:
            self.num_pending -= 1

    def _validate_body[Body: RequestBody](self, raw_body: bytes, body_type: type[Body]) -> Body:
        try:
            body = body_type.model_validate(read_json(raw_body, "The body"))
        except ValidationError as error:
            raise _convert_validation_error(error) from None
        check_model(body.model, self._model_names)
        return body


def _convert_validation_error(error: ValidationError) -> ApiError:
    details = error.errors(include_url=False, include_input=False)[0]
    path = [str(part)[:80] for part in details["loc"]]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        return ApiError(400, str(cause), cause.param)
    if not path:
        return ApiError(400, "The body must be a JSON object.")
    if details["type"] == "extra_forbidden":
        return ApiError(400, f"{'.'.join(path)} is not supported.", path[0])
    return ApiError(400, f"{'.'.join(path)}: {details['msg']}.", path[0])
