"""A minimal API dialect: the prompt is in `input`, and the output is token ids."""

import msgspec

from pagetide.api.dialect import GenerationBody, ResponseEncoder, encode_json
from pagetide.protocol.endpoints import encode_sse_event
from pagetide.sampling_params import SamplingParams


class ToyRequest(GenerationBody):
    input: str
    length: int = 4

    def create_choices(self, input_processor):
        params = SamplingParams(
            max_tokens=self.length, temperature=0, ignore_eos=True, cache_salt=self.cache_salt
        )
        return input_processor.prepare_choices([self.input], params)


class ToyResponse(msgspec.Struct):
    output: list[int]


class ToyEncoder(ResponseEncoder[ToyRequest]):
    response_type = ToyResponse

    def encode_response(self):
        return encode_json(ToyResponse(self.choices[0].take_delta().token_ids))

    def encode_deltas(self, deltas):
        return b"".join(encode_sse_event(encode_json(delta.token_ids)) for _, delta in deltas)

    def encode_stream_end(self):
        return b"event: end\ndata: []\n\n"
