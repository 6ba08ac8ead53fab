# Four prefill and four decode workers with fixed step times, as in examples/4p4d.toml.
# The model and hardware are required names; with fixed timings they decide nothing.
traffic:
  source: {type: trace, format: mooncake, block_size: 512, paths: [TRACE]}
  load: {type: trace_timestamps}
engine:
  mode: disaggregated
  model: Qwen/Qwen3-32B-FP8
  hardware: h200_sxm
  backend: vllm
  context_length: 131072
  kv_transfer: {bytes_per_token: 131072, bandwidth_gb_per_second: 50}
  workers:
    prefill: &pool
      parallelism: {replicas: 4}
      scheduler: {max_batched_tokens: 8192, max_sequences: 256}
      kv_cache: {block_size: 512, capacity: {type: fixed, blocks: 2000}}
      timing: {type: fixed, prefill_ms: 200, decode_ms: 20}
    decode: *pool
