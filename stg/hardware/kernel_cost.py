"""How long a kernel takes: a roofline at the shares of peak that real kernels reach."""

from stg.hardware.topology import Device


def kernel_ns(device: Device, op_class: str, dtype: str, flops: int, moved_bytes: int) -> int:
    efficiency = device.attention_efficiency if op_class in ("attention", "scan") else device.gemm_efficiency
    peak = device.peak_flops(dtype)
    # With no rate for the dtype (fp32 on a TPU), only the loss and the optimizer get here; memory bounds them.
    compute_ns = flops / (peak * efficiency) * 1e9 if peak else 0.0
    memory_ns = moved_bytes / (device.memory_bandwidth * device.memory_efficiency)
    return max(1, round(max(compute_ns, memory_ns) + device.kernel_latency * 1e3))
