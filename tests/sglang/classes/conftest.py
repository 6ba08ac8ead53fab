import json
import os

import pytest

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")

CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 256, "intermediate_size": 64,
    "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 4, "vocab_size": 1024,
    "max_position_embeddings": 1024,
}  # fmt: skip


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def publish(model_folder):
    """Return a function that parses a server's flags and publishes them, as SGLang's launcher does."""
    from sglang.srt import runtime_context
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    def publish(flags=""):
        load_plugins()
        given = (
            f"--model-path {model_folder} --device cpu --attention-backend torch_native --skip-tokenizer-init {flags}"
        )
        server_args = prepare_server_args(given.split())
        server_args.resolve_once()
        runtime_context.publish(server_args, role="tokenizer")

    yield publish
    runtime_context.reset_context()
