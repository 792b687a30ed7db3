"""Takes the arguments of `vllm serve`, and runs llama.cpp's server on the same Llama weights in its place.

vLLM's own builds need a GPU. Like vLLM, this leaves a worker process beside the server.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors


def install(folder, llama_server):
    """Returns the path for SEATRIAL_VLLM."""
    (path := folder / "vllm").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{llama_server}" "{folder}" "$@"\n'
    )
    path.chmod(0o755)
    return str(path)


def convert(folder, out):
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer, heads = (
        gguf.GGUFWriter(out, "llama"),
        {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]},
    )
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    texts = {id: text for text, id in tokenizer["model"]["vocab"].items()}
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(id, f"[{id}]") for id in range(config["vocab_size"])])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if id in controls else kinds.NORMAL for id in range(config["vocab_size"])])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and not halves
            values = values.reshape(heads[name[-13]], 2, -1, config["hidden_size"]).swapaxes(1, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), values.reshape(stored["shape"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("server", "scratch", "command", "folder", "--host", "--port"):
        parser.add_argument(name)
    given, _ = parser.parse_known_args()
    Path(given.scratch, "started.json").write_text(json.dumps([sys.argv[3:], sorted(os.environ)]))
    convert(Path(given.folder), model := Path(given.scratch, f"{given.port}.gguf"))
    subprocess.Popen(["sleep", "3600"])
    options = ["--model", model, "--host", given.host, "--port", given.port, "--api-key", os.environ["VLLM_API_KEY"]]
    os.execv(given.server, [given.server, *options, "--threads", "1", "--parallel", "4", "--offline", "--no-webui"])
