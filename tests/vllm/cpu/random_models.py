"""Small checkpoints with random weights, and the tokenizer of the manual's model."""

import torch
import transformers
from engines import MODEL

WINDOW = 64
SMALL = {
    "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    "num_hidden_layers": 4, "max_position_embeddings": 1024, "tie_word_embeddings": False,
    "initializer_range": 0.15,  # With smaller weights, the next token would hardly depend on the cache.
}  # fmt: skip
CONFIGS = {
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "nemotron_h": {
        "hybrid_override_pattern": "M*M-", "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2,
        "ssm_state_size": 16, "chunk_size": 32,
    },
    "qwen3_next": {
        "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    },
}  # fmt: skip
FLAGS = {"nemotron_h": "--no-enable-prefix-caching", "qwen3_next": "--dtype bfloat16"}
"""What the CPU build needs in order to run these models at all."""


def write_model(folder, kind):
    """Write a checkpoint of that `model_type`, and return the flags that serve it under the manual's name."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **CONFIGS[kind], vocab_size=len(tokenizer))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    tokenizer.save_pretrained(folder / kind)
    return f"--model {folder / kind} --served-model-name {MODEL} {FLAGS.get(kind, '')}"


def write_image_model(folder):
    """Write a small Idefics3, and return the flags that serve it under the manual's name."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 64})
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template).save_pretrained(folder)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Idefics3Config(
        vision_config=vision | {"image_size": 64, "patch_size": 16},
        text_config=SMALL | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=2,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return f"--model {folder} --served-model-name {MODEL}"
