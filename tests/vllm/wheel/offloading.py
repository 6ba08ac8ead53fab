"""vLLM's CPU offloading, with its CUDA copies replaced by plain ones."""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

CONFIG = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"spec_name": "Spec", "spec_module_path": __name__, "cpu_bytes_to_use": 2**24},
}


class Copier(OffloadingWorker):
    def __init__(self):
        self.stored, self.finished = {}, []

    def pieces(self, pointers, spec):
        """Yield the key, address and size of each layer's part of each block."""
        addresses, chunks = zip(pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True), spec.block_ids.tolist()
        for blocks, layers in zip(pointers.group_block_counts, pointers.group_data_ref_counts, strict=True):
            own, chunks = chunks[:blocks], chunks[blocks:]
            yield from (((chunk, layer), *next(addresses)) for layer in range(layers) for chunk in own)

    def submit_store(self, job_id, device_ptrs, dst_spec):
        self.stored |= {
            key: ctypes.string_at(address, size) for key, address, size in self.pieces(device_ptrs, dst_spec)
        }
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for key, address, size in self.pieces(device_ptrs, src_spec):
            ctypes.memmove(address, self.stored[key], size)
        self.finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids): ...


class Spec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return Copier()
