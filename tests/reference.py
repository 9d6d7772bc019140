"""A Llama-style model on one document, in NumPy and float64. It shares no code with `llm`."""

import jax
import numpy as np
from scipy.special import expit, log_softmax, softmax


def logits(config, params, ids):
    params = jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    length, size = len(ids), config.head_size
    turns = np.outer(np.arange(length), config.position.theta ** (-2 * np.arange(size // 2) / size))

    def norm(x, layer):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * layer["scale"]

    def rotate(x):
        turned = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * np.exp(1j * turns)
        return np.hstack([turned.real, turned.imag])

    def head(x, layer, n):
        shared = n // (config.heads // config.kv_heads)
        q = x @ layer["query"]["kernel"][:, n]
        k, v = (x @ layer[name]["kernel"][:, shared] for name in ("key", "value"))
        if config.qk_norm:
            q, k = norm(q, layer["query_norm"]), norm(k, layer["key_norm"])
        scores = np.where(np.tri(length), rotate(q) @ rotate(k).T / np.sqrt(size), -np.inf)
        return softmax(scores, -1) @ v @ layer["output"]["kernel"][n]

    x = params["embedding"][list(ids)]
    for index in range(config.layers):
        layer = params["decoder"][f"layer_{index}"]
        normed = norm(x, layer["attention_norm"])
        x = x + sum(head(normed, layer["attention"], n) for n in range(config.heads))
        normed, mlp = norm(x, layer["feed_forward_norm"]), layer["feed_forward"]
        gate = normed @ mlp["gate"]["kernel"]
        x = x + (gate * expit(gate) * (normed @ mlp["up"]["kernel"])) @ mlp["down"]["kernel"]
    return (
        norm(x, params["decoder"]["final_norm"]) @ params.get("unembedding", params["embedding"]).T
    )


def nats(config, params, ids, targets):
    return -log_softmax(logits(config, params, ids), -1)[np.arange(len(ids)), list(targets)]
