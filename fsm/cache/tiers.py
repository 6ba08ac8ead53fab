"""The directory of a tiered cache: which tier has which block, and what to copy next. One serves all ranks.

To offload is to copy blocks to the next slower tier, and to onboard is to copy them back to the device. The cache is
write-through: a computed block is offloaded tier by tier, and also stays where it was. So an eviction never has to wait
for a copy.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, repeat

from msgspec import Struct

from ...events.tiers import Copy, Tier
from .prefix import PrefixCache

MAX_REPORTED_BLOCKS = 750_000
"""The most blocks that one report lists as stored, or as evicted."""
_OFFLOAD_BYTES = 256 * 2**20
"""The most that one offload copies on one rank. An onboarding waits behind at most one offload."""


class PromptBlocks(Struct, eq=False, gc=False):
    """The device blocks that one prompt holds."""

    blocks: list[int]
    """The blocks, in the prompt's order."""
    computed: list[int]
    """The hashes of the leading blocks that already contain their KV."""
    hits: dict[Tier, int]
    """How many blocks came from each tier of the cache. A tier that gave none is left out."""
    clears: int
    """How often the cache had been cleared when the prompt got its blocks. After another clear, it caches nothing."""
    released: bool = False


@dataclass(slots=True, eq=False)
class Transfer:
    """One offload or one onboarding. Its source and target blocks are in use until `Tiers.settle` ends it."""

    copies: list[Copy]
    hashes: list[int]
    """The hash of each copied block, in order."""
    owners: list[PromptBlocks]
    """The prompt that each copied block belongs to."""

    def is_onboarding(self) -> bool:
        return self.copies[0].target == "device"


def blocks_per_offload(block_bytes: int) -> int:
    """Return how many blocks one offload may copy, given the bytes of a block on the rank where it is largest."""
    return max(1, _OFFLOAD_BYTES // block_bytes)


class Tiers:
    """Allocates device blocks to prompts, and plans the transfers between tiers. The caller carries them out.

    Args:
        blocks: The number of blocks in each tier, the fastest tier first.
    """

    def __init__(self, blocks: Mapping[Tier, int]) -> None:
        self.caches: dict[Tier, PrefixCache] = {tier: PrefixCache(total) for tier, total in blocks.items()}
        """The tiers, the fastest first."""
        self.device = self.caches["device"]
        self.hits: Counter[Tier] = Counter()
        """How many blocks prompts have got from each tier."""
        self.damaged = 0
        """How many disk blocks were found damaged."""
        self.onboarding: set[int] = set()
        """The device blocks that a transfer may still write."""
        self._clears = 0
        self._below: dict[Tier, Tier] = dict(pairwise(self.caches))
        """For each tier but the slowest, the next slower tier."""
        self._offload_queues: dict[Tier, OrderedDict[int, PromptBlocks]] = {tier: OrderedDict() for tier in self._below}
        """For each tier, the hashes that wait to be offloaded from it.

        A queued host block counts as in use. A queued device block does not, since new prompts matter more than old
        ones.
        """
        self._offloading: set[int] = set()
        """The hashes of the offload that is under way."""
        self._max_disk_queue = max(self.device.total, blocks.get("host", 0) // 2)
        """Limits the host blocks that wait for a slow disk, unless the host is too small to add hits anyway."""
        self._max_prefix_blocks = max((blocks[tier] for tier in self._below.values()), default=0)
        """How many of a prompt's blocks are offloaded. More would only evict the start of the same prompt."""
        self._max_device_offload = max(1, self.device.total // 4)
        """Limits one offload from the device, since new prompts cannot have its blocks until it ends."""

    def lookup(self, hashes: Iterable[int], onboard: bool = True) -> list[Tier]:
        """Return the fastest tier of each block of the longest cached prefix. Without `onboard`, search the device."""
        return self._find(hashes, self.caches if onboard else ["device"])

    def acquire(self, count: int, hashes: Sequence[int], onboard: bool) -> tuple[PromptBlocks, Transfer | None] | None:
        """Allocate device blocks to a prompt, sharing those of its prefix that are cached on the device.

        Args:
            count: How many blocks the prompt needs.
            hashes: The hashes of the leading blocks to look for.
            onboard: Whether to look in the slower tiers too.

        Returns:
            The prompt's blocks, and the transfer that onboards more of its prefix, if any. None if the blocks do not
            fit now.
        """
        device = self.device
        if not hashes:
            return (PromptBlocks(device.take(count), [], {}, self._clears), None) if count <= device.available else None
        hits = len(shared := device.leading_blocks(hashes))
        if count - hits > device.available_beside(shared):
            return None
        device.use(shared)
        # The remaining blocks are not shared, so the prompt can recompute any that turn out to be damaged.
        blocks = shared + device.take(count - hits)
        prompt = PromptBlocks(blocks, list(hashes[:hits]), {"device": hits} if hits else {}, self._clears)
        self.hits["device"] += hits
        if not self._below:
            return prompt, None
        self._touch(hashes, self._below.values())
        self._queue_offload(prompt, prompt.computed, 0)
        return prompt, self._plan_onboarding(prompt, hashes[hits:]) if onboard else None

    def grow(self, prompt: PromptBlocks, count: int) -> bool:
        """Add `count` blocks to a prompt if they fit, and return whether they did."""
        if fits := count <= self.device.available:
            prompt.blocks += self.device.take(count)
        return fits

    def publish(self, prompt: PromptBlocks, hashes: Sequence[int]) -> None:
        """Cache the prompt's next computed blocks under these hashes, and queue them to be offloaded."""
        start = len(prompt.computed)
        prompt.computed += hashes
        if prompt.clears != self._clears:
            return
        self.device.publish(prompt.blocks[start : start + len(hashes)], hashes)
        if self._below:
            self._queue_offload(prompt, hashes, start)

    def release(self, prompt: PromptBlocks) -> None:
        """Give a prompt's blocks back. Those that are cached stay so until they are evicted."""
        prompt.released = True
        self.device.release(prompt.blocks)
        if self._below and prompt.clears == self._clears:
            self._touch(prompt.computed, self._below.values())
            # The slower tiers may have evicted these blocks while the prompt held them, so offload those again.
            kept = [self._offloading, *(self.caches[tier].block_of for tier in self._below.values())]
            lost = (h for h in prompt.computed[: self._max_prefix_blocks] if not any(h in known for known in kept))
            self._enqueue("device", zip(lost, repeat(prompt)))

    def clear(self) -> None:
        """Empty every tier, and keep out what the open prompts and transfers would add later."""
        self._clears += 1
        for tier, queue in self._offload_queues.items():
            if tier != "device":
                self.caches[tier].release(self.caches[tier].leading_blocks(queue))
            queue.clear()
        for cache in self.caches.values():
            cache.forget_all()

    def take_changes(self, *, anew: bool = False) -> Iterator[tuple[Tier, list[int], list[int]]]:
        """Yield reports of the hashes that each tier has stored and evicted since the last call.

        With `anew`, all that a tier has counts as stored.
        """
        for tier, cache in self.caches.items():
            stored, evicted = cache.take_changes()
            stored = list(cache.block_of) if anew else stored
            for start in range(0, max(len(stored), len(evicted)), MAX_REPORTED_BLOCKS):
                some = slice(start, start + MAX_REPORTED_BLOCKS)
                yield tier, stored[some], evicted[some]

    def next_offload(self, max_blocks: int) -> Transfer | None:
        """Return the next offload, or None if nothing is queued, nothing fits, or the last one is not yet settled."""
        for tier, queue in () if self._offloading else self._offload_queues.items():
            if not queue:
                continue
            source, target = self.caches[tier], self.caches[self._below[tier]]
            transfer, limit = Transfer([], [], []), min(max_blocks, target.available)
            if tier == "device":
                limit = min(limit, self._max_device_offload)
            while queue and len(transfer.hashes) < limit:
                block_hash, prompt = queue.popitem(last=False)
                if block_hash in source.block_of and block_hash not in target.block_of:
                    transfer.hashes.append(block_hash)
                    transfer.owners.append(prompt)
                    source.use([source.block_of[block_hash]])
                if tier != "device":
                    source.release([source.block_of[block_hash]])
            if transfer.hashes:
                sources = source.leading_blocks(transfer.hashes)
                transfer.copies.append(Copy(tier, self._below[tier], sources, target.take(len(sources))))
                self._offloading = set(transfer.hashes)
                return transfer
        return None

    def settle(self, transfer: Transfer, damaged: Collection[int] | None) -> None:
        """End a transfer that no rank can still be running: cache what it copied, and release its blocks.

        Args:
            transfer: The transfer.
            damaged: The disk blocks that were read back damaged. None if a rank failed, so that nothing is cached.
        """
        if not transfer.is_onboarding():
            self._offloading.clear()
        else:
            self.onboarding.difference_update(*(copy.targets for copy in transfer.copies))
        if damaged is not None and transfer.is_onboarding():
            self._finish_onboarding(transfer, damaged)
        elif damaged is not None and transfer.owners[0].clears == self._clears:
            [copy] = transfer.copies
            self.caches[copy.target].publish(copy.targets, transfer.hashes)
            if copy.target in self._below:
                self._enqueue(copy.target, zip(transfer.hashes, transfer.owners, strict=True))
        for copy in reversed(transfer.copies):
            self.caches[copy.source].release(copy.sources)
            self.caches[copy.target].release(copy.targets)
        # A prompt that was offloaded in several batches would look oldest at its start, and be evicted from there.
        for block_hash, prompt in zip(transfer.hashes, transfer.owners, strict=True):
            if prompt.released and prompt.computed[-1:] == [block_hash]:
                self._touch(prompt.computed, self.caches)

    def _find(self, hashes: Iterable[int], tiers: Collection[Tier]) -> list[Tier]:
        found: list[Tier] = []
        for block_hash in hashes:
            holders: list[Tier] = [tier for tier in tiers if block_hash in self.caches[tier].block_of]
            if not holders:
                break
            found.append(holders[0])
        return found

    def _plan_onboarding(self, prompt: PromptBlocks, hashes: Sequence[int]) -> Transfer | None:
        """Return the transfer that fills the prompt's next blocks from the slower tiers, or None if they miss."""
        found = self._find(hashes, self._below.values())
        transfer, start = Transfer([], list(hashes[: len(found)]), [prompt] * len(found)), 0
        own = prompt.blocks[len(prompt.computed) :]
        for tier, run in groupby(found):
            end = start + len(list(run))
            copy = Copy(tier, "device", self.caches[tier].leading_blocks(hashes[start:end]), own[start:end])
            self.caches[tier].use(copy.sources)
            self.device.use(copy.targets)
            self.onboarding.update(copy.targets)
            transfer.copies.append(copy)
            start = end
        return transfer if found else None

    def _finish_onboarding(self, transfer: Transfer, damaged: Collection[int]) -> None:
        """Publish the onboarded blocks up to the first damaged one, and drop the damaged ones from the disk tier."""
        prompt = transfer.owners[0]
        read: list[tuple[Tier, int]] = [(copy.source, block) for copy in transfer.copies for block in copy.sources]
        intact = next((at for at, (tier, block) in enumerate(read) if tier == "disk" and block in damaged), len(read))
        for block in damaged:
            self.caches["disk"].forget(block)
        self.damaged += len(damaged)
        hits = Counter[Tier](tier for tier, _ in read[:intact])
        prompt.hits.update(hits)
        self.hits.update(hits)
        self.publish(prompt, transfer.hashes[:intact])

    def _queue_offload(self, prompt: PromptBlocks, hashes: Sequence[int], start: int) -> None:
        """Queue a prompt's blocks for offload. The first of them is at position `start` in the prompt."""
        for tier in self._below:
            self._enqueue(tier, zip(hashes[: max(0, self._max_prefix_blocks - start)], repeat(prompt)))

    def _enqueue(self, tier: Tier, blocks: Iterable[tuple[int, PromptBlocks]]) -> None:
        """Queue for offload those of the hashes that are in `tier` and not yet in the tier below."""
        source, target, queue = self.caches[tier], self.caches[self._below[tier]], self._offload_queues[tier]
        for block_hash, prompt in blocks:
            if tier != "device" and len(queue) >= self._max_disk_queue:
                break
            if block_hash in source.block_of and block_hash not in target.block_of and block_hash not in queue:
                queue[block_hash] = prompt
                if tier != "device":
                    source.use([source.block_of[block_hash]])
        # Queued device blocks can be evicted, so drop their entries now and then to bound the queue.
        if len(queue) > 2 * source.total:
            self._offload_queues[tier] = OrderedDict(entry for entry in queue.items() if entry[0] in source.block_of)

    def _touch(self, hashes: Sequence[int], tiers: Iterable[Tier]) -> None:
        for tier in tiers:
            self.caches[tier].touch(hashes)
