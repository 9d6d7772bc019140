"""llama.cpp's side of benchmark_inference.py, through its C interface. It takes Llamas only."""

import ctypes
import os
import tempfile
import time

import gguf
import llama_cpp as lib
import numpy as np
import torch
import transformers
from serving import SETTINGS, serve

CORES = os.process_cpu_count()


def write_gguf(path: str) -> None:
    source = transformers.AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype="bfloat16")
    config, writer = source.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, x in source.requires_grad_(False).named_parameters():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbouring features
            x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        name = names.get_name(name, [".weight"])
        if x.ndim == 1:
            writer.add_tensor(name, x.float().numpy())
        else:
            bytes_ = x.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, bytes_, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


lib.llama_backend_init()
with tempfile.TemporaryDirectory() as folder:
    write_gguf(path := f"{folder}/bf16.gguf")
    if SETTINGS["type"] != "BF16":
        wanted = lib.llama_model_quantize_default_params()
        wanted.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{SETTINGS['type']}")
        lib.llama_model_quantize(path.encode(), (path := path + "q").encode(), ctypes.byref(wanted))
    model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
batch = lib.llama_batch_init(1 << 15, 0, 1)
contexts: dict[tuple, int] = {}


def context_for(rows: int, length: int) -> int:
    if (rows, length) not in contexts:
        options = lib.llama_context_default_params()
        options.n_ctx = options.n_batch = rows * (length + 256)
        options.n_seq_max, options.n_threads, options.n_threads_batch = rows, CORES, CORES
        options.flash_attn_type = int(SETTINGS["flash"])
        contexts[rows, length] = lib.llama_init_from_model(model, options)
    lib.llama_memory_clear(lib.llama_get_memory(contexts[rows, length]), False)
    return contexts[rows, length]


def extend(context: int, rows: list[list[int]], start: int, all_logits: bool = False) -> np.ndarray:
    places = [(row, place) for row, ids in enumerate(rows) for place in range(len(ids))]
    batch.n_tokens = len(places)
    for n, (row, place) in enumerate(places):
        batch.token[n], batch.pos[n] = rows[row][place], start + place
        batch.n_seq_id[n], batch.seq_id[n][0] = 1, row
        batch.logits[n] = all_logits or place == len(rows[row]) - 1
    if status := lib.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode gave {status}")
    return np.ctypeslib.as_array(
        lib.llama_get_logits(context), (len(places) if all_logits else len(rows), size)
    )


def go_on(context: int, logits: np.ndarray, start: int, tokens: int) -> None:
    for step in range(tokens):
        logits = extend(context, logits.argmax(-1)[:, None].tolist(), start + step)


def decode(prompts: list[list[int]], tokens: int) -> dict:
    context = context_for(len(prompts), len(prompts[0]) + tokens)
    logits, started = extend(context, prompts, 0), time.perf_counter()
    go_on(context, logits, len(prompts[0]), tokens)
    return {"rate": len(prompts) * tokens / (time.perf_counter() - started)}


def prefill(prompts: list[list[int]], tokens: int) -> dict:
    started = time.perf_counter()
    for ids in prompts:
        context = context_for(1, len(ids) + tokens)
        go_on(context, extend(context, [ids], 0), len(ids), tokens - 1)
    return {"rate": sum(map(len, prompts)) / (time.perf_counter() - started)}


def score(prompts: list[list[int]]) -> dict:
    started, losses = time.perf_counter(), []
    for ids in prompts:
        logits = torch.from_numpy(extend(context_for(1, len(ids)), [ids], 0, all_logits=True))
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).item())
    return {
        "rate": sum(map(len, prompts)) / (time.perf_counter() - started),
        "loss": np.mean(losses),
    }


serve(lib.__version__, decode, prefill, score)
