import re

import pytest
from tiny import ROOT

import image_transformer as it


def test_the_page_on_parts_of_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)), page)
    run, score = page["run"], page["score"]
    assert isinstance(run.model.layout.patterns[0], page["Strided"])
    assert isinstance(run.model.distribution, page["Cauchy"])
    assert page["images"].shape == (4, 8, 8, 3)
    assert score.bits_per_dim < 7
    assert score.proof.proof_holds
    with pytest.raises(it.UserError, match="trained with the model MyModel"):
        it.load("runs/mine")
