"""Finds the network cards that are nearest a GPU, from the PCI tree in sysfs."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GPU_CLASSES, _GPU_VENDORS = ("0x0300", "0x0302", "0x0380", "0x1200"), ("0x10de", "0x1002")
"""The PCI classes of NVIDIA's and AMD's GPUs. A server's own display adapter is of another vendor."""


def gpu_address(index: int | None) -> str | None:
    """Return the PCI address of the CUDA device with that index, or by default of the one that this thread uses.

    Return None if the process has not used CUDA, or if its torch is too old to say.
    """
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    gpu = cuda.get_device_properties(cuda.current_device() if index is None else index)
    if not hasattr(gpu, "pci_domain_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def card_for(gpu: str, cards: Mapping[str, Path]) -> str | None:
    """Return the name of the card that a GPU should use, or None if sysfs does not list the GPU.

    GPUs that have the same nearest cards take them in turn, in the order of their addresses.

    Args:
        gpu: The GPU's PCI address.
        cards: Each card's folder in the PCI tree, or a link to it.
    """
    if not (PCI_DEVICES / gpu).exists():
        return None
    nearest = _nearest(gpu, cards)
    sharing = sorted({gpu, *(other for other in _gpus() if _nearest(other, cards) == nearest)})
    return nearest[sharing.index(gpu) % len(nearest)]


def _nearest(gpu: str, cards: Mapping[str, Path]) -> list[str]:
    """Return the cards that share the most PCI bridges with a GPU. If none shares any, prefer its NUMA node."""
    own = (PCI_DEVICES / gpu).resolve()

    def nearness(card: Path) -> tuple[int, bool]:
        shared = Path(os.path.commonpath([own, card.resolve()]))
        return len(shared.parts), _read(card / "numa_node") == _read(own / "numa_node")

    by_name = {name: nearness(card) for name, card in cards.items()}
    return sorted((name for name in cards if by_name[name] == max(by_name.values())), key=lambda n: cards[n].resolve())


def _gpus() -> list[str]:
    """Return the addresses of all the host's GPUs. A container lists them too, even those that it may not use."""
    return [
        device.name
        for device in PCI_DEVICES.iterdir()
        if _read(device / "class").startswith(_GPU_CLASSES) and _read(device / "vendor") in _GPU_VENDORS
    ]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
