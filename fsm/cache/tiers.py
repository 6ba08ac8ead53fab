"""Which tier has which block, and what is to be copied next. It is kept once, for all ranks.

Blocks are written through: a computed block is copied down tier by tier, and stays where it was. So an eviction
never has to wait for a copy.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, repeat

from ...events.tiers import Copy, Tier
from .prefix import PrefixCache


@dataclass(slots=True, eq=False)
class Holding:
    """One prompt's device blocks, in order."""

    blocks: list[int]
    computed: list[int]
    """The hashes of the leading ones that hold their KV."""
    hits: Counter[Tier]
    released: bool = False


@dataclass(slots=True, eq=False)
class Transfer:
    """The blocks of its copies are in use until it is settled."""

    copies: list[Copy]
    hashes: list[int]
    """Of those blocks, in order."""
    owners: list[Holding]
    """Whose prompt each is part of."""

    def is_onboarding(self) -> bool:
        return self.copies[0].target == "device"


class Tiers:
    def __init__(self, blocks: Mapping[Tier, int]) -> None:
        self.caches: dict[Tier, PrefixCache] = {tier: PrefixCache(total) for tier, total in blocks.items()}
        """The fastest first."""
        self.device = self.caches["device"]
        self.hits: Counter[Tier] = Counter()
        self.damaged = 0
        self.onboarding: set[int] = set()
        """The device blocks that a transfer may still write."""
        self._below: dict[Tier, Tier] = dict(pairwise(self.caches))
        self._due: dict[Tier, OrderedDict[int, Holding]] = {tier: OrderedDict() for tier in self._below}
        """The hashes that are yet to be offloaded from each tier.

        A host block is in use meanwhile. A device block is not, since new prompts matter more than old ones.
        """
        self._offloading: set[int] = set()
        self._most_due_to_disk = max(self.device.total, blocks.get("host", 0) // 2)
        """So that a slow disk holds up only a host that is too small to add hits of its own."""
        self._longest_kept = max((blocks[tier] for tier in self._below.values()), default=0)
        """What lies beyond the size of every slower tier would only push out the start of its own prompt."""
        self._most_offloaded = max(1, self.device.total // 4)

    def lookup(self, hashes: Iterable[int], onboard: bool = True) -> list[Tier]:
        """For each block of the longest cached prefix, the fastest tier that has it."""
        return self._find(hashes, self.caches if onboard else ["device"])

    def acquire(self, count: int, hashes: Sequence[int], onboard: bool) -> tuple[Holding, Transfer | None] | None:
        """None if `count` blocks do not fit now. `hashes` are those to look for."""
        shared = self.device.leading_blocks(hashes)
        if count - len(shared) > self.device.available_beside(shared):
            return None
        self.device.use(shared)
        # All that follows is the holder's own, so that it can compute whatever turns out to be damaged.
        own = self.device.take(count - len(shared))
        holding = Holding(shared + own, [], Counter[Tier](repeat("device", len(shared))))
        self.hits.update(holding.hits)
        self._touch(hashes, self._below.values())
        self.publish(holding, hashes[: len(shared)])
        return holding, self._onboarding(holding, hashes[len(shared) :]) if onboard else None

    def grow(self, holding: Holding, count: int) -> bool:
        if fits := count <= self.device.available:
            holding.blocks += self.device.take(count)
        return fits

    def publish(self, holding: Holding, further: Sequence[int]) -> None:
        """The next blocks are computed, and have those hashes."""
        start = len(holding.computed)
        holding.computed += further
        self.device.publish(holding.blocks[start : start + len(further)], further)
        for tier in self._below:
            self._queue(tier, zip(further[: max(0, self._longest_kept - start)], repeat(holding)))

    def release(self, holding: Holding) -> None:
        holding.released = True
        self.device.release(holding.blocks)
        self._touch(holding.computed, self._below.values())
        if self._below:  # while it was held, the slower tiers may have evicted it
            kept = [self._offloading, *(self.caches[tier].block_of for tier in self._below.values())]
            lost = (h for h in holding.computed[: self._longest_kept] if not any(h in some for some in kept))
            self._queue("device", zip(lost, repeat(holding)))

    def next_offload(self, most_blocks: int) -> Transfer | None:
        """Only once the one before is settled."""
        for tier, due in self._due.items():
            source, target = self.caches[tier], self.caches[self._below[tier]]
            transfer, room = Transfer([], [], []), min(most_blocks, target.available)
            if tier == "device":  # they cannot be had for a new prompt meanwhile
                room = min(room, self._most_offloaded)
            while due and len(transfer.hashes) < room:
                block_hash, holding = due.popitem(last=False)
                if block_hash in source.block_of and block_hash not in target.block_of:
                    transfer.hashes.append(block_hash)
                    transfer.owners.append(holding)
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
        """Once no rank can still be copying. `damaged` are disk blocks, and None means that some rank failed."""
        if not transfer.is_onboarding():
            self._offloading.clear()
        else:
            self.onboarding.difference_update(*(copy.targets for copy in transfer.copies))
        if damaged is not None and transfer.is_onboarding():
            self._onboarded(transfer, damaged)
        elif damaged is not None:
            [copy] = transfer.copies
            self.caches[copy.target].publish(copy.targets, transfer.hashes)
            if copy.target in self._below:
                self._queue(copy.target, zip(transfer.hashes, transfer.owners, strict=True))
        for copy in reversed(transfer.copies):
            self.caches[copy.source].release(copy.sources)
            self.caches[copy.target].release(copy.targets)
        # A prompt that went in several batches would now look oldest at its start.
        for block_hash, holding in zip(transfer.hashes, transfer.owners, strict=True):
            if holding.released and holding.computed[-1:] == [block_hash]:
                self._touch(holding.computed, self.caches)

    def _find(self, hashes: Iterable[int], tiers: Collection[Tier]) -> list[Tier]:
        found: list[Tier] = []
        for block_hash in hashes:
            holders: list[Tier] = [tier for tier in tiers if block_hash in self.caches[tier].block_of]
            if not holders:
                break
            found.append(holders[0])
        return found

    def _onboarding(self, holding: Holding, hashes: Sequence[int]) -> Transfer | None:
        found = self._find(hashes, self._below.values())
        transfer, start = Transfer([], list(hashes[: len(found)]), [holding] * len(found)), 0
        own = holding.blocks[len(holding.computed) :]
        for tier, run in groupby(found):
            end = start + len(list(run))
            copy = Copy(tier, "device", self.caches[tier].leading_blocks(hashes[start:end]), own[start:end])
            self.caches[tier].use(copy.sources)
            self.device.use(copy.targets)
            self.onboarding.update(copy.targets)
            transfer.copies.append(copy)
            start = end
        return transfer if found else None

    def _onboarded(self, transfer: Transfer, damaged: Collection[int]) -> None:
        holding = transfer.owners[0]
        read: list[tuple[Tier, int]] = [(copy.source, block) for copy in transfer.copies for block in copy.sources]
        sound = next((at for at, (tier, block) in enumerate(read) if tier == "disk" and block in damaged), len(read))
        for block in damaged:
            self.caches["disk"].forget(block)
        self.damaged += len(damaged)
        for hits in (holding.hits, self.hits):
            hits.update(tier for tier, _ in read[:sound])
        self.publish(holding, transfer.hashes[:sound])

    def _queue(self, tier: Tier, blocks: Iterable[tuple[int, Holding]]) -> None:
        source, target, due = self.caches[tier], self.caches[self._below[tier]], self._due[tier]
        for block_hash, holding in blocks:
            if tier != "device" and len(due) >= self._most_due_to_disk:
                break
            if block_hash in source.block_of and block_hash not in target.block_of and block_hash not in due:
                due[block_hash] = holding
                if tier != "device":
                    source.use([source.block_of[block_hash]])
        if len(due) > 2 * source.total:
            self._due[tier] = OrderedDict(entry for entry in due.items() if entry[0] in source.block_of)

    def _touch(self, hashes: Sequence[int], tiers: Iterable[Tier]) -> None:
        for tier in tiers:
            self.caches[tier].touch(hashes)
