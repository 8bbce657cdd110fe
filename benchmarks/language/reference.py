"""Llama in plain NumPy, on the weights of a GGUF file as the `gguf` package dequantises them, a matrix at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from nncompiler.ir import Array

_ROWS = 512  # Of a matrix, for a thread to dequantise.


class Llama:
    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self._fields = reader.fields
        self._tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
        if (architecture := reader.fields["general.architecture"].contents()) != "llama":
            raise ValueError(f"its architecture is {architecture!r}, and the reference knows only 'llama'")
        self._output = "output" if "output" in self._tensors else "token_embd"
        self._heads, self._kv_heads = self._setting("attention.head_count"), self._setting("attention.head_count_kv")

    @property
    def vocabulary(self) -> int:
        return len(self._tensors["token_embd"].data)

    def step_bytes(self, past: int, itemsize: int) -> int:
        """What a step must read: every weight but an embedding that is only looked up, and the cache."""
        read = [tensor for name, tensor in self._tensors.items() if name != "token_embd" or name == self._output]
        channels = sum(len(tensor.data) for name, tensor in self._tensors.items() if name.endswith(("_k", "_v")))
        return int(sum(tensor.n_bytes for tensor in read)) + past * channels * itemsize

    def logits(self, ids: Sequence[int], count: int) -> Array:
        """For the last `count` positions."""
        table = self._tensors["token_embd"]
        x = gguf.dequantize(table.data[list(ids)], table.tensor_type)
        for layer in range(self._setting("block_count")):
            name = f"blk.{layer}."
            normed = self._norm(x, name + "attn_norm")
            mixed = self._attend(*(self._project(normed, f"{name}attn_{part}") for part in "qkv"))
            x = x + self._project(mixed, name + "attn_output")
            normed = self._norm(x, name + "ffn_norm")
            gate, up = self._project(normed, name + "ffn_gate"), self._project(normed, name + "ffn_up")
            x = x + self._project(gate * (1 + np.tanh(gate / 2)) / 2 * up, name + "ffn_down")
        return self._project(self._norm(x[-count:], "output_norm"), self._output)

    def _setting(self, key: str) -> Any:
        return self._fields[f"llama.{key}"].contents()

    def _project(self, x: Array, name: str) -> Array:
        tensor = self._tensors[name]
        parts = (tensor.data[start : start + _ROWS] for start in range(0, len(tensor.data), _ROWS))
        with ThreadPoolExecutor() as threads:
            matrices = list(threads.map(partial(gguf.dequantize, qtype=tensor.tensor_type), parts))
        return np.concatenate([x @ matrix.T for matrix in matrices], 1)

    def _norm(self, x: Array, name: str) -> Array:
        square = np.mean(x * x, -1, keepdims=True) + self._setting("attention.layer_norm_rms_epsilon")
        return np.asarray(x / np.sqrt(square) * self._tensors[name].data)

    def _rotate(self, x: Array) -> Array:
        """Neighbouring channels of [tokens, heads, channels] are one complex number."""
        tokens, _, channels = x.shape
        speeds = self._setting("rope.freq_base") ** (-np.arange(0, channels, 2) / channels)
        speeds = speeds / self._tensors["rope_freqs"].data if "rope_freqs" in self._tensors else speeds
        turns = np.exp(1j * np.arange(tokens)[:, None, None] * speeds).astype(np.complex64)
        return np.asarray(x.view(np.complex64) * turns).view(np.float32)

    def _attend(self, queries: Array, keys: Array, values: Array) -> Array:
        tokens, group = len(queries), self._heads // self._kv_heads
        q = self._rotate(queries.reshape(tokens, self._heads, -1)).swapaxes(0, 1)
        k = self._rotate(keys.reshape(tokens, self._kv_heads, -1)).swapaxes(0, 1).repeat(group, 0)
        v = values.reshape(tokens, self._kv_heads, -1).swapaxes(0, 1).repeat(group, 0)
        scores = np.where(np.tri(tokens, dtype=bool), q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return np.asarray(shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(tokens, -1)


def expected_logits(path: Path, ids: Sequence[int], count: int) -> Array:
    return Llama(path).logits(ids, count)
