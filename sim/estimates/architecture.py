"""The sizes of a model that decide its speed and its use of memory."""

from msgspec import Struct


class Attention(Struct, frozen=True, kw_only=True):
    """One kind of attention layer."""

    layers: int
    parameters: int
    """The parameters of one layer."""
    heads: int
    kv_heads: int
    """The number of parts into which a token's KV can be split among GPUs. It is 1 for latent attention."""
    kv_values: int
    """The values that one layer caches for each token."""
    prefill_width: int
    """The values that one head multiplies for each pair of tokens in a prompt: its key's size plus its value's."""
    decode_width: int
    """The same for a token that is decoded. Latent attention then works on the latent vector, which is wider."""
    reach: int | None = None
    """The most tokens that one token attends to, or None for all earlier ones."""
    is_sliding: bool = False
    """Whether the layer drops the KV of the tokens that are out of its reach."""
    index_values: int = 0
    """With sparse attention, the further values that a layer caches for each token, to choose the tokens in reach."""
    index_heads: int = 0
    is_latent: bool = False


class Recurrence(Struct, frozen=True, kw_only=True):
    """The layers that keep a state of fixed size in place of KV, as Mamba and linear attention do."""

    layers: int = 0
    parameters: int = 0
    """The parameters of one layer."""
    heads: int = 0
    state_bytes: int = 0
    """The size of one layer's state for one sequence."""


class Experts(Struct, frozen=True, kw_only=True):
    """The routed experts."""

    layers: int = 0
    count: int = 0
    """The experts in one layer."""
    active: int = 0
    """The experts that one token goes to in one layer."""
    parameters: int = 0
    """The parameters of one expert."""
    has_shared: bool = False
    """Whether each such layer also has an expert that every token goes to."""


class Architecture(Struct, frozen=True, kw_only=True):
    """A model, as far as an estimate needs to know it."""

    model_type: str
    hidden: int
    vocabulary: int
    ties_embeddings: bool
    attention: tuple[Attention, ...]
    recurrence: Recurrence = Recurrence()
    feed_forward_layers: int
    """The number of feed-forward layers, with or without experts."""
    dense_parameters: int
    """The feed-forward parameters that every token passes through, in all layers. Shared experts are among them."""
    experts: Experts = Experts()
    vision_parameters: int = 0
    context_tokens: int | None = None
    """The most tokens of a request, if the config gives them."""

    @property
    def mixing_layers(self) -> int:
        """The number of attention and recurrent layers."""
        return sum(kind.layers for kind in self.attention) + self.recurrence.layers

    @property
    def mixing_parameters(self) -> int:
        """The parameters of all attention and recurrent layers."""
        return sum(kind.layers * kind.parameters for kind in (*self.attention, self.recurrence))

    @property
    def expert_parameters(self) -> int:
        return self.experts.layers * self.experts.count * self.experts.parameters

    @property
    def head_parameters(self) -> int:
        """The parameters of the output head. The embeddings have as many, unless they are tied to it."""
        return self.vocabulary * self.hidden

    @property
    def unquantized_parameters(self) -> int:
        """The parameters of the embeddings, the output head and the vision tower, which checkpoints keep at 16 bits."""
        return self.head_parameters * (1 if self.ties_embeddings else 2) + self.vision_parameters

    @property
    def parameters(self) -> int:
        return self.mixing_parameters + self.dense_parameters + self.expert_parameters + self.unquantized_parameters

    @property
    def active_parameters(self) -> int:
        """The parameters that one token of text is multiplied with."""
        routed = self.experts.layers * self.experts.active * self.experts.parameters
        return self.mixing_parameters + self.dense_parameters + routed + self.head_parameters
