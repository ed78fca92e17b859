"""Estimate a few plans, and write the bundle of the fastest that fits."""

import stg

job = {"model": "llama3-8b", "topology": "dgx-h100", "gpus": 16}
estimates = [stg.estimate(**job, tp=tp, pp=pp) for tp in (1, 2, 4) for pp in (1, 2)]
for estimate in estimates:
    plan = f"tp {estimate.job['tp']}, pp {estimate.job['pp']}"
    print(f"{plan}: {estimate.step_time_s:.2f} s, {estimate.peak_memory_bytes / 2**30:.0f} GiB")

best = min((estimate for estimate in estimates if estimate.fits), key=lambda estimate: estimate.step_time_s)
print("Wrote", stg.generate(**best.job).output)
