"""Measures a real GPU for gpu_accuracy.py. It needs 80 GB, PyTorch with CUDA, `transformers`, and `ncu` on PATH.

python benchmarks/gpu_record.py FOLDER
"""

import gc
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import stg

SIZES = {
    "llama3-8b": {"hidden_size": 4096, "intermediate_size": 14_336, "tie_word_embeddings": False},
    "llama3.2-1b": {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
}
# The model, its layers, the sequence's length, the batch, and the framework.
STEPS = [
    ("llama3-8b", 4, 8192, 1, "fsdp"),
    ("llama3-8b", 8, 2048, 2, "fsdp"),
    ("llama3.2-1b", 16, 4096, 2, "fsdp"),
    ("llama3-8b", 4, 8192, 1, "torchtitan"),
    ("llama3-8b", 8, 2048, 2, "torchtitan"),
    ("llama3.2-1b", 16, 4096, 2, "torchtitan"),
]
DECODES = [(1, 1024), (16, 1024), (64, 2048)]  # the batch, and the tokens in each cache


def normal(*shape, grad=False):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def median_s(run, warm_s=2.0, repeats=9):
    """After long enough for the clock to settle under the power limit."""
    times, start = [], None
    while len(times) < repeats:
        before = time.perf_counter()
        run()
        torch.cuda.synchronize()
        start = start or time.perf_counter()
        times += [time.perf_counter() - before] * (before - start > warm_s)
    return statistics.median(times)


def train(folder, name, layers, length, batch, framework):
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "use_cache": False}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES[name], **heads, num_hidden_layers=layers))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

    def loss_of(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    for layer in model.model.layers:
        if framework == "torchtitan":
            layer.compile(dynamic=False)
        fully_shard(layer, mp_policy=policy)
    fully_shard(model, mp_policy=policy)
    loss_of = torch.compile(loss_of, dynamic=False) if framework == "torchtitan" else loss_of
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.randint(128_256, (batch, length), device="cuda")

    def step():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            loss_of(model(tokens).logits, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    measured = {"step_time_s": median_s(step), "peak_memory_bytes": torch.cuda.max_memory_reserved()}
    with stg.record(folder, host_trace=False):
        step()
    changes = {"layers": layers, "framework.eager_loss": framework == "fsdp"}
    job = {"model": name, "set": changes, "seq_len": length, "framework": framework}
    return measured | {"job": job | {"micro_batch": batch, "global_batch": batch}}


@torch.no_grad()
def decode(folder, batch, past):
    """Llama 3 8B's step in one CUDA graph, with the projections fused as serving engines do."""
    shapes = [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)]
    layers = [[normal(*shape) / 64 for shape in shapes] + [normal(2, batch, 8, past, 128)] for _ in range(32)]
    head, gain, start = normal(128_256, 4096), normal(4096), normal(batch, 4096)

    def step():
        x = start
        for qkv, out, up, down, cache in layers:
            query, new = functional.linear(functional.rms_norm(x, [4096], gain), qkv).split([4096, 2048], -1)
            cache[:, :, :, -1] = new.view(batch, 2, 8, 128).transpose(0, 1)
            mixed = functional.scaled_dot_product_attention(query.view(batch, 32, 1, 128), *cache, enable_gqa=True)
            x = x + functional.linear(mixed.reshape(batch, 4096), out)
            gate, value = functional.linear(functional.rms_norm(x, [4096], gain), up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * value, down)
        return functional.linear(functional.rms_norm(x, [4096], gain), head).argmax(-1)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    measured = {"step_time_s": median_s(graph.replay, 0.5)}
    with stg.record(folder):
        graph.replay()
    job = {"model": "llama3-8b", "mode": "decode", "batch": batch, "prompt_len": past - 1, "output_len": 2}
    return measured | {"job": job | {"set": {"framework.pass_overhead": 0}}}


def shapes(folder):
    """Seeded shapes, each after a pause, so that these are the rates of a kernel alone."""
    choose, flush = random.Random(0).choice, normal(1 << 26)
    widths = [1024, 2048, 3584, 4096, 5120, 8192, 14_336, 28_672]

    def products_and_attention(cases):
        for kind, sizes in cases:
            tensors = [normal(*size, grad=kind != "product") for size in sizes]
            for _ in range(3):
                flush.add_(1)
                if kind == "product":
                    functional.linear(*tensors)
                    continue
                with sdpa_kernel(kind):
                    result = functional.scaled_dot_product_attention(*tensors, is_causal=True)
                torch.autograd.grad(result, tensors, result)
            torch.cuda.synchronize()
            time.sleep(0.02)

    rows = [1, 8, 32, 128, 384, 1024, 2048, 4096, 8192, 16_384]
    cases = [("product", [(choose(rows), depth := choose(widths)), (choose(widths), depth)]) for _ in range(120)]
    for kind in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        for _ in range(20):
            shape = (choose([1, 2, 4]), choose([8, 16, 32]), choose([1024, 2048, 4096, 8192]), choose([64, 128, 128]))
            cases.append((kind, [shape] * 3))
    products_and_attention(cases)
    with stg.record(folder):
        products_and_attention(cases)


def streams(folder):
    """A product on a side stream waits for one on the main stream, which then waits for it."""
    side, x = torch.cuda.Stream(), normal(8192, 8192)

    def run():
        first = x @ x
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = first @ x
        torch.cuda.current_stream().wait_stream(side)
        second.relu_().sum().item()

    run()
    with stg.record(folder):
        run()


def known_kernels():
    """For Nsight Compute: FLOPs and bytes that can be worked out by hand."""
    square, long, narrow = normal(4096, 4096), torch.randn(1 << 27, device="cuda"), normal(1, 4096)
    single, eighth, one = square.float(), square.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    with torch.cuda.profiler.profile():
        square @ square, single @ single, long * long, narrow @ square, narrow + narrow
        torch._scaled_mm(eighth, eighth.t(), one, one, out_dtype=torch.bfloat16)
        torch.cuda.synchronize()


def main(folder):
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    runs = {}
    for kind, cases in ((decode, DECODES), (train, STEPS)):
        for case in cases:
            name = "-".join(map(str, (kind.__name__, *case)))
            runs[name] = kind(folder / name, *case)
            print(name, runs[name], flush=True)
            (folder / "runs.json").write_text(json.dumps({"device": torch.cuda.get_device_name(), "runs": runs}))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    shapes(folder / "shapes")
    streams(folder / "streams")
    dist.destroy_process_group()
    options = ["--set", "full", "--clock-control", "none", "--profile-from-start", "off", "-f", "-o", folder / "known"]
    subprocess.run(["ncu", *options, sys.executable, __file__, "--known"], check=True)


if __name__ == "__main__":
    known_kernels() if sys.argv[1] == "--known" else main(Path(sys.argv[1]))
