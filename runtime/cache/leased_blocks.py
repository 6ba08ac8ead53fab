"""The rules by which rooms on a cache leader's node may use the cache's device blocks."""

from collections.abc import Callable, Collection, Sequence

from ...fsm.cache.tiers import Tiers


class LeasedBlocks:
    """The `BlockOwner` of a pool that has a cache.

    A room may read the blocks of a lease that is ready, and write those of them that are not cached.
    """

    def __init__(self, tiers: Tiers, on_release: Callable[[], None]) -> None:
        self._device = tiers.device
        self._onboarding = tiers.onboarding
        self._on_release = on_release

    def check_usable(self, blocks: Collection[int], *, writes: bool) -> None:
        for block in blocks:
            if not self._device.is_in_use(block):
                raise ValueError(f"block {block} is in no open lease, so the cache may give it to another prompt")
            if block in self._onboarding:
                raise ValueError(f"block {block} is still being onboarded: wait until its lease is ready")
            if writes and (self._device.is_cached(block) or self._device.is_shared(block)):
                raise ValueError(
                    f"block {block} holds cached KV that other prompts may share;"
                    " receive into lease.blocks[lease.hits:], with start=lease.hits"
                )

    def pin(self, blocks: Sequence[int]) -> None:
        self._device.use(blocks)

    def unpin(self, blocks: Sequence[int]) -> None:
        self._device.release(blocks)
        self._on_release()
