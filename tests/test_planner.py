"""The plan that is chosen when the job gives no degree."""

import itertools

import pytest

import stg


def test_the_choice_is_the_best_of_all_that_fit():
    job = {"model": "llama3-8b", "topology": "dgx-a100", "gpus": 16, "set": {"topology.device.memory": 40}}
    times = []
    for tp, pp, vpp, micro_batch in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16), range(1, 9), (1, 2)):
        try:
            estimate = stg.estimate(**job, tp=tp, pp=pp, vpp=vpp, micro_batch=micro_batch)
        except stg.InputError:
            continue
        if estimate.peak_memory_bytes <= 36 * 2**30:
            times.append(estimate.step_time_s)
    chosen = stg.estimate(**job)
    assert len(times) > 10 and chosen.peak_memory_bytes <= 36 * 2**30
    assert chosen.step_time_s <= min(times) * 1.01


def test_the_headline_job_fits():
    estimate = stg.estimate(model="llama3-70b", gpus=72)
    assert estimate.fits and estimate.job["tp"] * estimate.job["pp"] * estimate.job["dp"] == 72
    assert (estimate.job["global_batch"], estimate.job["seq_len"]) == (144, 8192)


def test_what_the_job_fixed_is_kept():
    fixed = {"schedule": "gpipe", "micro_batch": 2, "zero": 0, "sequence_parallel": False, "global_batch": 8}
    assert fixed.items() <= stg.estimate(model="llama3-8b", gpus=8, **fixed).job.items()


def test_any_degree_makes_the_others_1():
    job = stg.estimate(model="llama3-70b", gpus=72, tp=4).job
    assert [job[key] for key in ("tp", "cp", "pp", "vpp", "ep", "etp", "dp", "micro_batch")] == [
        4,
        1,
        1,
        1,
        1,
        1,
        18,
        1,
    ]


def test_when_nothing_fits_the_closest_plan_is_named():
    with pytest.raises(stg.InputError, match=r"no plan fits llama3-70b on 4 x GB200 .* --tp \d --pp \d, needs"):
        stg.estimate(model="llama3-70b", gpus=4)


def test_a_stated_plan_that_does_not_fit_gets_a_warning_and_its_traces(tmp_path):
    bundle = stg.generate(model="llama3-70b", gpus=2, tp=2, output=tmp_path / "bundle")
    assert not bundle.estimate.fits and "185 GiB" in bundle.warnings[0]
    assert (bundle.output / "workload.1.et").exists()
