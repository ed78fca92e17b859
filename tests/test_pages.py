"""The HTML pages, in a real browser."""

import pytest
import yaml
from browser import column, opened

import stg

pytestmark = pytest.mark.browser

MARKUP = "<b>x<img src=y onerror=alert(1)>"


def test_a_sweeps_page_plots_and_sorts_and_keeps_names_as_text(tmp_path):
    (tmp_path / f"{MARKUP}.yaml").write_text("extends: gpt2\nsizes: {layers: 3}")
    grid = {"model": ["gpt2", f"{MARKUP}.yaml", "</script>"], "gpus": [2, 8, 16]}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"description": MARKUP, "base": {"tp": 2}, "grid": grid}))
    stg.sweep(tmp_path / "sweep.yaml", output=tmp_path)
    with opened(tmp_path / "results.html") as page:
        assert page.locator(".figure").count() == 3 and page.locator("img").count() == 0
        assert f"{MARKUP}.yaml" in page.locator(".xtick").all_text_contents()
        assert "Pareto front" in page.locator(".legendtext").all_text_contents()
        page.get_by_role("button", name="gpus").click()
        assert column(page, "gpus") == ["2"] * 3 + ["8"] * 3 + ["16"] * 3
        page.get_by_role("button", name="gpus").click()
        assert column(page, "gpus")[0] == "16" and "</script>" in column(page, "model")
