"""Small configs of the model families that people serve. vLLM's own classes build the models from them."""

SMALL = {
    "hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32,
    "num_hidden_layers": 4, "vocab_size": 1024, "max_position_embeddings": 1024, "tie_word_embeddings": False,
}  # fmt: skip
WINDOW = 40
MLA = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ONE_IN_FOUR = ["sliding_attention"] * 3 + ["full_attention"]


def family(architecture, model_type, **fields):
    return SMALL | {"architectures": [architecture], "model_type": model_type, **fields}


def mamba(groups):
    return family(
        "NemotronHForCausalLM", "nemotron_h", hybrid_override_pattern="M*M-M*M-", num_hidden_layers=8,
        num_key_value_heads=2, mamba_num_heads=8, mamba_head_dim=32, n_groups=groups, ssm_state_size=16, conv_kernel=4,
    )  # fmt: skip


FAMILIES = {
    "llama": family("LlamaForCausalLM", "llama"),
    "mistral": family("MistralForCausalLM", "mistral", sliding_window=WINDOW),
    "gpt-oss": family(
        "GptOssForCausalLM", "gpt_oss", layer_types=ONE_IN_FOUR[2:] * 2, sliding_window=WINDOW, num_local_experts=4,
        **EXPERTS,
    ),
    "gemma-4": family(
        "Gemma4ForCausalLM", "gemma4_text", layer_types=ONE_IN_FOUR * 2, num_hidden_layers=8, sliding_window=WINDOW,
        num_key_value_heads=8, num_global_key_value_heads=2, global_head_dim=64, attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
    ),
    "mimo-v2": family(
        "MiMoV2FlashForCausalLM", "llama", num_key_value_heads=2, swa_num_key_value_heads=4, swa_num_attention_heads=8,
        swa_head_dim=32, swa_v_head_dim=32, v_head_dim=32, hybrid_layer_pattern=[0, 1, 0, 1], moe_layer_freq=[0] * 4,
        sliding_window_size=WINDOW, layernorm_epsilon=1e-5, rope_theta=1e4, swa_rope_theta=1e4,
    ),
    "llama-4": family(
        "Llama4ForCausalLM", "llama4_text", attention_chunk_size=48, num_local_experts=4, intermediate_size_mlp=64,
        num_experts_per_tok=1,
    ),
    "deepseek": family(
        "DeepseekV3ForCausalLM", "deepseek_v3", **MLA, **EXPERTS, num_key_value_heads=8, first_k_dense_replace=9,
        n_routed_experts=8, n_group=1, topk_group=1, num_nextn_predict_layers=1,
    ),
    "nemotron-h": mamba(groups=4),
    "mamba with one group": mamba(groups=1),
    "qwen3-next": family(
        "Qwen3NextForCausalLM", "qwen3_next", num_hidden_layers=8, num_key_value_heads=2, linear_num_key_heads=4,
        linear_num_value_heads=8, linear_key_head_dim=32, linear_value_head_dim=32, linear_conv_kernel_dim=4,
        num_experts=4, shared_expert_intermediate_size=64, num_nextn_predict_layers=1, **EXPERTS,
    ),
    "lfm2": family("Lfm2ForCausalLM", "lfm2", layer_types=["conv", "full_attention"] * 2, conv_L_cache=3, conv_dim=256,
        block_dim=256, block_ff_dim=64),
    "kimi-linear": family(
        "KimiLinearForCausalLM", "kimi_linear", **MLA | {"q_lora_rank": None}, num_key_value_heads=8, mla_use_nope=True,
        linear_attn_config={
            "kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 4, "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
    ),
}  # fmt: skip
