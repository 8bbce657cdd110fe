"""Tiny random decoders in the styles of optimum and of onnxruntime-genai, and their logits from onnxruntime."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.networks.llama import Llama
from tests.onnx_models import make_model, node, onnxruntime_for, save

LLAMA = Llama(width=64, depth=2, heads=4, kv_heads=2, hidden=64, vocabulary=96)
HEAD, LONGEST, BLOCK = 16, 64, 32
GENAI_CONFIG = {"model": {"context_length": LONGEST, "eos_token_id": [2, 5], "decoder": {"head_size": HEAD}}}


def optimum_model():
    return LLAMA.build("llama")


def merged(with_past):
    """Its branch for a prompt is never read."""
    graph = with_past.graph
    names = [output.name for output in graph.output]
    taken = helper.make_graph(graph.node, "with past", [], graph.output)
    prompt = [node("Identity", ["input_ids"], [f"no {name}"]) for name in names]
    other = helper.make_graph(prompt, "no past", [], [helper.make_empty_tensor_value_info(x.output[0]) for x in prompt])
    choice = node("If", "use_cache_branch", names, then_branch=taken, else_branch=other)
    flag = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    whole = helper.make_graph([choice], "merged", [*graph.input, flag], graph.output, graph.initializer)
    return helper.make_model(whole, opset_imports=with_past.opset_import, ir_version=with_past.ir_version)


def without_mask(model):
    """As tracing one token leaves it."""
    (choice,) = (each for each in model.graph.node if each.op_type == "Where")
    choice.input[2] = choice.input[1]
    return model


class _Builder:
    def __init__(self, dtype, is_packed):
        self.dtype, self.is_packed, self.random = dtype, is_packed, np.random.default_rng(0)
        self.nodes, self.weights = [], {}

    def add(self, op_type, inputs, count=1, outputs=(), **attributes):
        results = [f"{op_type}{len(self.nodes)}.{at}" for at in range(count)] + list(outputs)
        is_standard = onnx.defs.has(op_type) and op_type != "RotaryEmbedding"
        domain = "" if is_standard or op_type == "SimplifiedLayerNormalization" else "com.microsoft"
        self.nodes.append(node(op_type, inputs, results, domain=domain, **attributes))
        return results[0] if count == 1 else results

    def weight(self, value, dtype=None):
        name = f"weight{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype or self.dtype)
        return name

    def gain(self, length):
        return self.weight(self.random.uniform(0.5, 1.5, length))

    def matrix(self, inputs, outputs):
        if not self.is_packed:
            return [self.weight(self.random.normal(0, inputs**-0.5, (inputs, outputs)))]
        codes = self.random.integers(256, size=(outputs, inputs // BLOCK, BLOCK // 2))
        return [self.weight(codes, np.uint8), self.weight(self.random.normal(0, 0.03, (outputs, inputs // BLOCK)))]

    def dense(self, x, inputs, outputs, matrix=None):
        packing = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK} if self.is_packed else {}
        operands = [x, *(matrix or self.matrix(inputs, outputs))]
        return self.add("MatMulNBits" if self.is_packed else "MatMul", operands, **packing)

    def embedded(self, matrix):
        """Tied to the output matrix."""
        if not self.is_packed:
            return self.add("Gather", [self.add("Transpose", matrix), "input_ids"])
        table = self.add("Reshape", [matrix[0], self.weight([LLAMA.vocabulary, -1], np.int64)])
        return self.add("GatherBlockQuantized", [table, "input_ids", matrix[1]], bits=4, block_size=BLOCK)

    def angles(self, total, switch):
        def tables(base):
            turns = np.outer(np.arange(LONGEST), base ** -np.linspace(0, 1, HEAD // 2))
            return [self.weight(np.cos(turns)), self.weight(np.sin(turns))]

        def branch(base):
            copies = [node("Identity", [name], [f"{name} again"]) for name in tables(base)]
            code = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
            results = [helper.make_tensor_value_info(x.output[0], code, None) for x in copies]
            return helper.make_graph(copies, "angles", [], results)

        if not switch:
            return tables(1e4)
        is_long = self.add("Greater", [total, self.weight(switch, np.int64)])
        return self.add(
            "If", [is_long], 0, ["cos_cache", "sin_cache"], then_branch=branch(1e2), else_branch=branch(1e4)
        )


def genai_model(*, dtype=np.float32, is_packed=False, do_rotary=True, norms=None, switch=None, **attention):
    """With `do_rotary`, Q, K and V are one product. The `norms` of Q and K are "apart" from attention, or "inside"."""
    nn, width, heads = _Builder(dtype, is_packed), LLAMA.width, (LLAMA.heads, LLAMA.kv_heads, LLAMA.kv_heads)
    one, code = nn.weight([1], np.int64), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    last = nn.add("Sub", [nn.add("ReduceSum", ["attention_mask", one], keepdims=0), one])
    total = nn.add("Gather", [nn.add("Shape", ["attention_mask"]), nn.weight(1, np.int64)])
    lengths, angles = [nn.add("Cast", [x], to=TensorProto.INT32) for x in (last, total)], nn.angles(total, switch)
    output = nn.matrix(width, LLAMA.vocabulary)
    residual = nn.embedded(output)
    x = nn.add("SimplifiedLayerNormalization", [residual, nn.gain(width)])
    cache = [f"{layer}.{role}" for layer in range(LLAMA.depth) for role in ("key", "value")]

    def normalised(x, gain):
        rows = nn.add("Reshape", [x, nn.weight([0, -1, HEAD], np.int64)])
        return nn.add(
            "Reshape", [nn.add("SimplifiedLayerNormalization", [rows, gain], epsilon=0.1), nn.add("Shape", [x])]
        )

    for names in zip(cache[::2], cache[1::2], strict=True):
        if do_rotary and not norms:
            qkv = [nn.dense(x, width, sum(heads) * HEAD), "", ""]
        else:
            qkv = [nn.dense(x, width, count * HEAD) for count in heads]
        gains, extras = [nn.gain(HEAD) for _ in range(2 * bool(norms))], angles * do_rotary
        if norms == "apart":
            qkv[:2] = map(normalised, qkv, gains)
        elif norms:
            extras, attention["qk_norm_epsilon"] = [*angles, *[""] * 5, *gains], 0.1
        if not do_rotary:
            qkv[:2] = (nn.add("RotaryEmbedding", [part, "position_ids", *angles]) for part in qkv[:2])
        inputs = [*qkv, *(f"past_key_values.{name}" for name in names), *lengths, *extras]
        how = {"num_heads": heads[0], "kv_num_heads": heads[1], "do_rotary": int(do_rotary), **attention}
        mixed = nn.add("GroupQueryAttention", inputs, 1, [f"present.{name}" for name in names], **how)
        operands = [residual, nn.dense(mixed, width, width), nn.gain(width)]
        x, *_, residual = nn.add("SkipSimplifiedLayerNormalization", operands, 4)
    nn.add("Identity", [nn.dense(x, width, LLAMA.vocabulary, output)], 0, ["logits"])

    model = make_model(nn.nodes, {}, ["logits", *(f"present.{name}" for name in cache)], nn.weights, opset=21)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    extents = {"input_ids": "sequence", "attention_mask": "total"} | ({} if do_rotary else {"position_ids": "sequence"})
    model.graph.input.extend(
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", extent]) for name, extent in extents.items()]
        + [helper.make_tensor_value_info(f"past_key_values.{x}", code, ["batch", heads[1], "past", "d"]) for x in cache]
    )
    return model


def write_export(model, folder, **documents):
    """Each document is a JSON file beside the model."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return save(model, folder)


def reference_logits(model, ids):
    """For every position of one prompt."""
    count, feeds = len(ids), {}
    known = {"input_ids": [ids], "attention_mask": np.ones((1, count)), "position_ids": [range(count)]}
    for port in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        feeds[port.name] = np.array(known.get(port.name, np.zeros((1, LLAMA.kv_heads, 0, HEAD))), dtype)
    return onnxruntime_for(model)(feeds)["logits"][0].astype(np.float32)
