"""The names and shapes of the parameters of the GPU workloads' models, in the order in which gloam declares them.

It covers what those configs use: no biases, tied embeddings, MTP block, or dense layers among the sparse ones.
"""

from typing import Any

Config = dict[str, Any]
Shape = tuple[int, ...]
Shapes = dict[str, Shape]


def text_part(config: Config) -> Config:
    text: Config = config.get("text_config", config)
    return text


def under(path: str, shapes: Shapes) -> Shapes:
    return {f"{path}.{name}": shape for name, shape in shapes.items()}


def weights(**modules: Shape) -> Shapes:
    return {f"{module}.weight": shape for module, shape in modules.items()}


def mlp(hidden: int, width: int) -> Shapes:
    return weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def experts(text: Config) -> Shapes:
    hidden, width, count = text["hidden_size"], text["moe_intermediate_size"], text["n_routed_experts"]
    shapes: Shapes = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": (count,)}
    for expert in range(count):
        shapes |= under(f"experts.{expert}", mlp(hidden, width))
    return shapes | under("shared_experts", mlp(hidden, text["n_shared_experts"] * width))


def grouped_attention(text: Config) -> Shapes:
    hidden = text["hidden_size"]
    keys = hidden // text["num_attention_heads"] * text["num_key_value_heads"]
    return weights(k_proj=(keys, hidden), v_proj=(keys, hidden), q_proj=(hidden, hidden), o_proj=(hidden, hidden))


def latent_attention(text: Config) -> Shapes:
    hidden, heads = text["hidden_size"], text["num_attention_heads"]
    query_latent, latent = text["q_lora_rank"], text["kv_lora_rank"]
    content, rotary, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
    return weights(
        kv_a_layernorm=(latent,),
        q_a_proj=(query_latent, hidden),
        q_a_layernorm=(query_latent,),
        q_b_proj=(heads * (content + rotary), query_latent),
        kv_a_proj_with_mqa=(latent + rotary, hidden),
        kv_b_proj=(heads * (content + value), latent),
        o_proj=(hidden, heads * value),
    )


def indexer(text: Config) -> Shapes:
    hidden, heads, width = text["hidden_size"], text["index_n_heads"], text["index_head_dim"]
    shapes = weights(wq_b=(heads * width, text["q_lora_rank"]), wk=(width, hidden), k_norm=(width,))
    shapes |= {"k_norm.bias": (width,), "weights_proj.weight": (heads, hidden)}
    if pool := text.get("index_kpool"):
        shapes |= {"index_kpool_compress_gate": (width, hidden), "index_kpool_compress_ape": (pool, width)}
    return shapes


def delta_attention(text: Config) -> Shapes:
    hidden, linear = text["hidden_size"], text["linear_attn_config"]
    heads, width, taps = linear["num_heads"], linear["head_dim"], linear["short_conv_kernel_size"]
    channels = heads * width
    shapes = weights(o_norm=(width,))
    for letter in "qkv":
        shapes |= {f"{letter}_proj.weight": (channels, hidden), f"{letter}_conv1d.weight": (channels, 1, taps)}
    shapes |= weights(f_a_proj=(width, hidden), f_b_proj=(channels, width))
    shapes |= {"dt_bias": (channels,), "A_log": (heads,)}
    return shapes | weights(
        b_proj=(heads, hidden), g_a_proj=(width, hidden), g_b_proj=(channels, width), o_proj=(hidden, channels)
    )


def attention(text: Config, layer: int) -> Shapes:
    if "kv_lora_rank" not in text:
        return grouped_attention(text)
    if "layer_types" in text and text["layer_types"][layer] == "linear_attention":
        return delta_attention(text)
    selects = "indexer_types" in text and text["indexer_types"][layer] == "full"
    return latent_attention(text) | (under("indexer", indexer(text)) if selects else {})


def decoder_layer(text: Config, layer: int) -> Shapes:
    hidden = text["hidden_size"]
    shapes = under("self_attn", attention(text, layer))
    shapes |= under("mlp", experts(text) if "n_routed_experts" in text else mlp(hidden, text["intermediate_size"]))
    if streams := text.get("hc_mult"):
        outputs = (2 + streams) * streams
        for site in ("hc_attn", "hc_ffn"):
            shapes |= {f"{site}_fn": (outputs, streams * hidden), f"{site}_base": (outputs,), f"{site}_scale": (3,)}
    return shapes | weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))


def parameter_shapes(config: Config) -> Shapes:
    """A vision tower is left out, as `gloam init` leaves it out."""
    text = text_part(config)
    table = (text["vocab_size"], text["hidden_size"])
    decoder = weights(embed_tokens=table)
    for layer in range(text["num_hidden_layers"]):
        decoder |= under(f"layers.{layer}", decoder_layer(text, layer))
    decoder |= weights(norm=(text["hidden_size"],))
    return under("model" if text is config else "model.language_model", decoder) | weights(lm_head=table)
