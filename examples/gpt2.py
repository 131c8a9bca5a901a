"""GPT-2 in plain NumPy, with and without `tw.jit`.

    pip install huggingface_hub safetensors tokenizers
    python examples/gpt2.py "Alan Turing theorized that computers would one day become"

The first run downloads the weights of `openai-community/gpt2`, 550 MB. Nothing in the model knows of tilewise.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np

import tilewise as tw

MODEL = "openai-community/gpt2"


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def layer_norm(x, weight, bias):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return weight * centred / np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) + bias


def linear(x, weight, bias):
    return x @ weight + bias


def attention(x, c_attn, c_proj, heads):
    length, width = x.shape
    q, k, v = linear(x, **c_attn).reshape(length, 3, heads, width // heads).transpose(1, 2, 0, 3)
    scores = q @ k.transpose(0, 2, 1) / math.sqrt(width // heads)
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    return linear((softmax(scores) @ v).transpose(1, 0, 2).reshape(length, width), **c_proj)


def block(x, ln_1, attn, ln_2, mlp, heads):
    x = x + attention(layer_norm(x, **ln_1), **attn, heads=heads)
    return x + linear(gelu(linear(layer_norm(x, **ln_2), **mlp["c_fc"])), **mlp["c_proj"])


def forward(tokens, weights, heads):
    """The logits of the token that follows each position."""
    x = weights["wte"]["weight"][tokens] + weights["wpe"]["weight"][: len(tokens)]
    for layer in weights["h"]:
        x = block(x, **layer, heads=heads)
    return layer_norm(x, **weights["ln_f"]) @ weights["wte"]["weight"].T


def predict(tokens, weights, heads):
    """The likeliest token to follow each position."""
    return np.argmax(forward(tokens, weights, heads), axis=-1)


def generate(predict, prompt, count, weights, heads):
    """Continue greedily. No position sees a later one, so the length is fixed, and one compilation serves each step."""
    tokens = np.zeros(len(prompt) + count, np.int64)
    tokens[: len(prompt)] = prompt
    for position in range(len(prompt), len(tokens)):
        tokens[position] = predict(tokens, weights, heads)[position - 1]
    return tokens[len(prompt) :].tolist()


def nest(tensors):
    """The checkpoint's `h.0.ln_1.bias` as `weights["h"][0]["ln_1"]["bias"]`, without the masks that it stores."""
    weights = {}
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        if path[-1] != "attn":
            node = weights
            for key in path:
                node = node.setdefault(key, {})
            node[last] = tensor
    return weights | {"h": [weights["h"][str(number)] for number in range(len(weights["h"]))]}


def download():
    """The path of each of the model's files."""
    from huggingface_hub import hf_hub_download

    return {name: hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors", "tokenizer.json")}


def load(files):
    """The tokenizer, the weights and the number of heads."""
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    heads = json.loads(Path(files["config.json"]).read_text())["n_head"]
    return Tokenizer.from_file(files["tokenizer.json"]), nest(load_file(files["model.safetensors"])), heads


def main():
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2, under NumPy and under tw.jit.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=8, help="how many to add")
    arguments = parser.parse_args()
    tokenizer, weights, heads = load(download())
    prompt, longest = tokenizer.encode(arguments.prompt).ids, len(weights["wpe"]["weight"])
    if not prompt or arguments.tokens < 1 or len(prompt) + arguments.tokens > longest:
        parser.error(f"give a prompt and at least one token to add, at most {longest} tokens together")
    for name, function in {"numpy": predict, "tilewise": tw.jit(predict, strict=True)}.items():
        function(np.zeros(len(prompt) + arguments.tokens, np.int64), weights, heads)  # The first call compiles.
        start = time.perf_counter()
        text = tokenizer.decode(generate(function, prompt, arguments.tokens, weights, heads))
        print(f"{name:9}{time.perf_counter() - start:6.2f} s  {text!r}")


if __name__ == "__main__":
    main()
