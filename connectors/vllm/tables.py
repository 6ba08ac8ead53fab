"""Finds what a consumer needs in a request's block tables. vLLM keeps one table for each group of layers."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from ..common.commands import Span


class _Keeps(Enum):
    """What a group of layers keeps of a prompt."""

    EVERY_TOKEN = auto()
    WINDOW = auto()
    STATE = auto()
    """One block, at the position of the last token."""
    RING = auto()
    """One block, which is the first of its table."""


_MANAGERS = {
    "FullAttentionManager": _Keeps.EVERY_TOKEN,
    "RSWAManager": _Keeps.EVERY_TOKEN,
    "SinkFullAttentionManager": _Keeps.EVERY_TOKEN,
    "SlidingWindowManager": _Keeps.WINDOW,
    "DFlashSlidingWindowManager": _Keeps.WINDOW,
    "ChunkedLocalAttentionManager": _Keeps.WINDOW,
    "MambaManager": _Keeps.STATE,
    "CircularBufferManager": _Keeps.RING,
}


class BlockTables:
    """Reads the block tables of vLLM's `KVCacheManager`.

    Args:
        draft_tokens: How many of a prompt's last tokens the producer's drafter would get wrong.

    Raises:
        ValueError: A group of layers keeps its KV in a way that is not known.
    """

    def __init__(self, cache_manager: Any, draft_tokens: int) -> None:
        self._pool = cache_manager.block_pool
        self._groups: list[tuple[Any, _Keeps]] = []
        for manager in cache_manager.coordinator.single_type_managers:
            if (name := type(manager).__name__) not in _MANAGERS:
                raise ValueError(f"kvratchet's connector does not know which KV vLLM's {name} keeps")
            self._groups.append((manager, _MANAGERS[name]))
        self.keeps_every_token = all(keeps is _Keeps.EVERY_TOKEN for _, keeps in self._groups)
        # The consumer must compute the last token to sample from it. A state or a window cannot step back for that.
        self._left_to_consumer = max(draft_tokens, 0 if self.keeps_every_token else 1)

    def tokens_to_move(self, request: Any) -> int:
        """Return how many of the prompt's tokens the producer computes and sends. Both engines get the same answer."""
        if not self._left_to_consumer:
            return request.num_prompt_tokens
        tokens, sampling = request.num_prompt_tokens - self._left_to_consumer, request.sampling_params
        splits_media = any(item.mm_position.offset + item.mm_position.length > tokens for item in request.mm_features)
        scores_prompt = sampling.prompt_logprobs is not None or getattr(sampling, "prompt_logprob_token_ids", None)
        # vLLM needs the whole prompt for these, so the producer's copy could not be shortened.
        return 0 if splits_media or scores_prompt or request.resumable else max(0, tokens)

    def spans_to_send(self, request: str, tokens: int) -> list[Span] | None:
        """Return what the producer sends of a request, or None if vLLM has already freed some of it."""
        spans: list[Span] = []
        for manager, blocks, first, end in self._needed(request, tokens):
            if any(block.is_null for block in blocks):
                return None
            spans.append(Span([block.block_id for block in blocks], manager.block_size, first, first, end))
        return spans

    def spans_to_load(self, request: str, tokens: int) -> list[Span]:
        """Return what a request loads: all that it needs, less the blocks that came from the local prefix cache."""
        spans: list[Span] = []
        for manager, blocks, first, end in self._needed(request, tokens):
            size = manager.block_size
            new = list(takewhile(lambda block: block.block_hash is None and not block.is_null, reversed(blocks)))
            start = first + (len(blocks) - len(new)) * size
            spans.append(Span([block.block_id for block in reversed(new)], size, first, start, end))
        return spans

    def pin(self, spans: list[Span]) -> None:
        """Keep vLLM from reusing these blocks, even if it frees their request."""
        self._pool.touch(self._blocks_in(spans))

    def unpin(self, spans: list[Span]) -> None:
        self._pool.free_blocks(self._blocks_in(spans)[::-1])

    def has_blocks_in_use(self) -> bool:
        return self._pool.get_usage() > 0

    def _blocks_in(self, spans: list[Span]) -> list[Any]:
        return [self._pool.blocks[block] for span in spans for block in span.blocks]

    def _needed(self, request: str, tokens: int) -> Iterator[tuple[Any, list[Any], int, int]]:
        """Yield each group's manager, and the blocks and the range of tokens that decoding after `tokens` needs."""
        for manager, keeps in self._groups:
            size = manager.block_size
            if keeps in (_Keeps.STATE, _Keeps.RING):
                first = (tokens - 1) // size * size if keeps is _Keeps.STATE else 0
                end = first + size
            else:
                # A window moves from the start of a block, since vLLM may cache or offload that block as a whole.
                first, end = manager.get_num_skipped_tokens(tokens) // size * size, tokens
            yield manager, manager.req_to_blocks[request][first // size : -(-end // size)], first, end


def shorten_prompt(request: Any, tokens: int) -> None:
    """Cut a new request's prompt to that many tokens."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
    del request._all_token_ids[tokens:]  # vLLM has no call for this, and its own connectors do the same.
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.block_hashes.clear()
    request.update_block_hashes()
