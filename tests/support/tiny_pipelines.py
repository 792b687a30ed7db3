"""Tiny real diffusers pipelines with random weights, and a folder of pictures."""

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import tiny


def _tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 16
    return tokenizer


def _wan():
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 64, "num_layers": 2, "freq_dim": 32}
    text = transformers.UMT5Config(vocab_size=tiny.VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=1)
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=diffusers.WanTransformer3DModel(**shape, text_dim=32, rope_max_seq_len=32),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )


def _sd3():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 1}
    text = transformers.CLIPTextConfig(
        vocab_size=tiny.VOCABULARY, num_hidden_layers=1, bos_token_id=0, eos_token_id=1, **sizes
    )
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 3, "in_channels": 4, "out_channels": 4}
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "caption_projection_dim": 64}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**shape, **widths, sample_size=4, pos_embed_max_size=8),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=1, shift_factor=0.1),
        text_encoder=transformers.CLIPTextModelWithProjection(text),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        text_encoder_3=None,
        tokenizer_3=None,
    )


def save(folder, family):
    torch.manual_seed(0)
    {"wan": _wan, "sd3": _sd3}[family]().save_pretrained(folder)
    return folder


def pictures(folder):
    """Twelve, in a folder for each label."""
    random = np.random.default_rng(0)
    for index in range(12):
        (label := folder / ["dark_sky", "Bright"][index % 2]).mkdir(parents=True, exist_ok=True)
        values = random.integers(0, 50, (20, 30, 3), np.uint8) + np.uint8(200 * (index % 2))
        Image.fromarray(values).save(label / f"{index:02}.PNG")
    return folder
