"""Shrinks a family's default config until it trains in a second, and keeps each kind of layer that it has."""

import inspect

import transformers

from tests.support.tiny import VOCABULARY

LAYERS = 4
SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim d_embed "
    "embed_dim attention_hidden_size lru_width mm_embed_dim output_proj_dims projection_dim "
    "out_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "input_embedding_size output_embedding_size text_embed_dim o_lora_rank share_expert_dim "
    "vision_output_dim projector_input_dim projector_output_dim",
    128: "intermediate_size ffn_dim n_inner d_inner dff d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "dim_ff intermediate_size_mlp feed_forward_size mlp_dim dense_intermediate_size mamba_d_ssm "
    "prefix_dense_intermediate_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks depth num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads "
    "linear_num_key_heads num_key_value_heads index_n_heads zero_expert_num linear_num_heads "
    "swa_num_attention_heads swa_num_key_value_heads",
    16: "head_dim d_head dim_head kv_channels v_head_dim linear_key_head_dim linear_value_head_dim state_size "
    "mamba_d_state mamba_d_head mamba_head_dim mamba_headdim ssm_state_size hidden_size_per_layer_input "
    "global_head_dim index_head_dim qk_head_dim linear_head_dim swa_head_dim chunk_size mamba_chunk_size "
    "laurel_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads "
    "sliding_window attention_chunk_size attention_window_size window_size",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts moe_top_k num_selected_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    1024: "max_position_embeddings n_positions max_seq_len max_target_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
BY_KEY = {key: size for size, keys in SIZES.items() for key in keys.split()}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
NEEDED = "num_experts_per_tok", "n_routed_experts", "num_key_value_heads", "vocab_size"  # some defaults leave them out
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
OWN = {  # what a family needs beyond the rules
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "ergo": {"first_dense_intermediate_size": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def families():
    return sorted({config.model_type for config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING})


def tiny_config(family):
    return shrunk(transformers.AutoConfig.for_model(family))


def shrunk(config):
    values, accepted = config.to_dict(), inspect.signature(type(config)).parameters
    layers = next((values[key] for key in SIZES[LAYERS].split()[:7] if values.get(key)), None)
    changed = {}
    for key, value in ((key, value) for key, value in values.items() if key in accepted):
        if isinstance(
            part := getattr(config, key) if key in config.sub_configs else None, transformers.PreTrainedConfig
        ):
            changed[key] = shrunk(part)
        elif key in TOKENS:
            changed[key] = None if value is None else TOKENS[key]
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            changed[key] = VOCABULARY - 1 - len([name for name in changed if "_token_i" in name]) % 10
        elif key in BY_KEY and (isinstance(value, int) or (value is None and key in NEEDED)):
            changed[key] = BY_KEY[key]
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = [BY_KEY[key]] if key in BY_KEY else [x for i, x in enumerate(value) if x not in value[:i]]
            changed[key] = (kinds * LAYERS)[:LAYERS]
    changed |= {key: value for key, value in {"is_decoder": True, "initializer_range": 0.08}.items() if key in accepted}
    return type(config)(**changed | OWN.get(config.model_type, {}))
