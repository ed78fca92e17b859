"""A spread of small jobs over every strategy, on one tier and on several."""

from support import tiny

_NODES_OF_4 = {"topology.scale_up.size": 4}
_SMALL_TORUS = {f"topology.{axis}.size": 2 for axis in "xyz"}
_GPT = {"model": "gpt2", "seq_len": 128}
_WIDE = {"hidden": 512, "heads": 8, "kv_heads": 4}  # its messages are long enough to stream through a relay

SPREAD = {
    "one-gpu": tiny(gpus=1, dp=1),
    "dp2": tiny(gpus=2, dp=2),
    "dp8-zero0": tiny(gpus=8, dp=8, zero=0),
    "tp2": tiny(gpus=2, tp=2),
    "tp2-no-sp-fp32": tiny(gpus=4, tp=2, sequence_parallel=False, dtype="fp32"),
    "pp4-1f1b": tiny(gpus=4, pp=4, global_batch=16),
    "pp4-gpipe": tiny(gpus=8, pp=4, schedule="gpipe"),
    "pp3-uneven": tiny(gpus=12, tp=2, pp=3),
    "pp2-interleaved": tiny(gpus=8, tp=2, pp=2, vpp=2),
    "tied-pp2": tiny(gpus=8, tp=2, pp=2, set={"tied": True}),
    "gpt2-tp4-pp3": _GPT | {"gpus": 24, "tp": 4, "pp": 3, "dtype": "fp16"},
    "no-overlap": tiny(gpus=8, pp=2, set={"framework.overlap_grad_reduce": False}),
    "nodes-dp16": tiny(gpus=16, dp=16, topology="dgx-h100"),
    "nodes-dp16-zero0": tiny(gpus=16, dp=16, zero=0, topology="dgx-a100"),
    "nodes-tp-across": _GPT | {"gpus": 24, "tp": 12, "seq_len": 96, "topology": "dgx-h100", "set": {"layers": 2}},
    "nodes-pp-same-rail": tiny(gpus=16, tp=2, pp=2, topology="dgx-h200"),
    "nodes-pp-relayed": tiny(gpus=16, tp=2, pp=4, topology="dgx-b200", set=_WIDE),
    "nodes-interleaved-relayed": tiny(
        gpus=12, tp=2, pp=6, vpp=2, global_batch=24, set=_NODES_OF_4 | _WIDE | {"layers": 12}
    ),
    "nodes-tied-relayed": _GPT | {"gpus": 16, "tp": 2, "pp": 4, "topology": "h100-96gb"},
    "nodes-logical": tiny(gpus=16, tp=2, pp=4, topology="dgx-h100", collectives="logical"),
    "mesh": tiny(gpus=16, tp=2, pp=4, topology="mi300x"),
    "torus": tiny(gpus=32, tp=2, pp=2, topology="tpu-v4"),
    "torus-relayed": tiny(gpus=16, pp=16, topology="tpu-v4", set=_SMALL_TORUS | _WIDE | {"layers": 16, "tied": True}),
    "straggler": tiny(gpus=16, tp=2, pp=2, topology="dgx-h100", stragglers={5: 1.5}),
    "jitter": tiny(gpus=8, tp=2, pp=4, jitter=0.3, set=_NODES_OF_4),
    "nvl72-100": tiny(gpus=100, tp=2, pp=2),
    "nvl72-128": tiny(gpus=128, tp=2, pp=4, set=_WIDE),
    "nvl72-144": tiny(gpus=144, tp=2, pp=3),
    "nvl72-144-planned": tiny(gpus=144, topology="gb300-nvl72"),
    "nvl72-73": tiny(gpus=73, dp=73),
}
