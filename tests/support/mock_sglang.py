"""The mock engine, answering as SGLang does.

Its chats stream no token ids, it takes a request's id from `rid`, and it sends a token's text up to its last space
while the token ends inside a character.
"""

from aiohttp import web
from mock_engine import CONTEXT_TOKENS, PIECES, SPECIAL, MockEngine, prompts_of, text_of

_LONGEST_FIRST = sorted(range(SPECIAL), key=lambda token: (len(PIECES[token]), token), reverse=True)


def tokenized(text):
    data, tokens = text.encode(), []
    while data:
        tokens.append(next(token for token in _LONGEST_FIRST if data.startswith(PIECES[token])))
        data = data[len(PIECES[tokens[-1]]) :]
    return tokens


class MockSglang(MockEngine):
    """`info` has more fields for its `/server_info`."""

    def __init__(self, *models, info=None, **options):
        self.info = info or {}
        super().__init__(*models, **options)

    def _get(self, path):
        cards = [{"id": self.models[0], "owned_by": "sglang", "max_model_len": CONTEXT_TOKENS}]
        cards += [{"id": name, "owned_by": "sglang", "parent": self.models[0]} for name in self.adapters]
        answers = {
            "/ready": {},
            "/v1/models": {"data": cards},
            "/server_info": {"max_total_num_tokens": 4096, "sampling_defaults": "openai"} | self.info,
            "/v1/loads": {"loads": [{"num_waiting_reqs": self.waiting, "num_used_tokens": self.generated}]},
        }
        return web.json_response(answers.get(path), status=200 if path in answers else 500)

    def _tokenized(self, body):
        texts = body.get("prompt")
        return {"tokens": list(map(tokenized, texts)) if isinstance(texts, list) else prompts_of(body)[0]}

    def _detokenized(self, body):
        if max(body["tokens"], default=0) > SPECIAL:
            raise web.HTTPBadRequest
        return {"text": text_of(body["tokens"], skip_special=body.get("skip_special_tokens", True))}

    def _printable(self, text, whole):
        return whole[: max(len(text), whole.rfind(" ") + 1)] if whole.endswith("\ufffd") else whole

    def _lag(self, text, stops):
        return None if any(text.endswith(stop[:end]) for stop in stops for end in range(1, len(stop))) else 0

    def _as_sent(self, event, body, usage):
        event = event | {"id": body.get("rid")}
        for choice in event.get("choices", ()) if "messages" in body else ():
            assert not body.get("return_token_ids")
            if choice.get("delta", {}).get("content") and body.get("stream_options", {}).get("continuous_usage_stats"):
                event["usage"] = usage
        return event
