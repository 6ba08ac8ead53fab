"""Small checkpoints with random weights, and the tokenizer of the manual's model."""

import torch
import transformers
from sglang_servers import MODEL

SMALL = {
    "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_hidden_layers": 4, "max_position_embeddings": 1024, "tie_word_embeddings": False,
    "initializer_range": 0.1,  # With smaller weights, the next token would hardly depend on the cache.
}  # fmt: skip
CONFIGS = {
    "llama": {},
    "gemma3_text": {"head_dim": 64, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "deepseek_v3": {
        "kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
        "num_key_value_heads": 4, "first_k_dense_replace": 9,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512},
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*M-", "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 8, "head_dim": 64,
        "ssm_state_size": 16, "chunk_size": 32,
    },
}  # fmt: skip


def write_model(folder, kind):
    """Write a checkpoint of that `model_type`, and return the flags that serve it under the manual's name."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS[kind], vocab_size=len(tokenizer))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    tokenizer.save_pretrained(folder / kind)
    return f"--model-path {folder / kind} --served-model-name {MODEL}"
