"""The commands of benchmarks/, without their timings. The whole rehearsal is too long to be a test."""

import json
import sys
from functools import partialmethod

import pytest

import image_transformer as it
from benchmarks import accelerator
from benchmarks.checks import Checks
from benchmarks.hlo import Program
from benchmarks.report import doc_rows

# It takes the place of benchmarks.checks, and notes each call.
STAND_IN = """#!{python}
import json, os, sys, time
name, out = sys.argv[3], os.path.dirname(os.path.dirname(sys.argv[7]))
print(name, file=open(out + "/calls", "a"))
if name in os.environ.get("CRASH", "").split():
    print("the driver gave up", file=sys.stderr, flush=True)
    os.abort()
if name == os.environ.get("HANG"):
    time.sleep(99)
figure = float("nan" if name == os.environ.get("NAN") else 1)
print(json.dumps(dict(ok=True, device=os.environ.get("CARD", "H100"), rehearsal=False, figure=figure)))
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    (script := tmp_path / "python").write_text(STAND_IN.format(python=sys.executable))
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))

    def report(*options):
        accelerator.main(["--data", "any", "--out", str(tmp_path), "--only", "kernels", "causality", "prove", *options])

    return report


def outcomes(folder):
    return {row["check"]: row["ok"] for row in json.loads((folder / "report.json").read_text(), parse_constant=int)}


def test_a_crash_loses_no_other_check_and_only_it_is_run_again(report, tmp_path, monkeypatch):
    monkeypatch.setenv("CRASH", "causality")
    with pytest.raises(SystemExit, match="failed: causality"):
        report()
    assert outcomes(tmp_path) == {"device": True, "kernels": True, "causality": False, "prove": True}
    assert "the driver gave up" in (tmp_path / "report.json").read_text()
    monkeypatch.delenv("CRASH")
    (stale := tmp_path / "runs/causality").mkdir(parents=True)
    report()
    assert not stale.exists()
    assert all(outcomes(tmp_path).values())
    assert (tmp_path / "calls").read_text().split()[4:] == ["device", "causality"]

    monkeypatch.setenv("CARD", "T4")
    with pytest.raises(SystemExit, match="is of H100, not T4"):
        report()


def test_a_figure_that_is_not_finite_fails_its_check(report, tmp_path, monkeypatch):
    monkeypatch.setenv("NAN", "prove")
    with pytest.raises(SystemExit, match="failed: prove"):
        report()
    assert outcomes(tmp_path)["kernels"]


def test_a_check_that_hangs_is_stopped(report, tmp_path, monkeypatch):
    monkeypatch.setenv("HANG", "kernels")
    monkeypatch.setattr(accelerator, "CHECKS", [accelerator.Check("kernels", 0.05), *accelerator.CHECKS[1:]])
    with pytest.raises(SystemExit, match="failed: kernels"):
        report()
    assert outcomes(tmp_path)["prove"]


def test_checks_that_do_not_fit_the_minutes_are_left(report, tmp_path, capsys):
    report("--minutes", "1")
    assert outcomes(tmp_path) == {"device": True}
    assert "go on with: kernels, causality, prove" in capsys.readouterr().err


def test_the_report_sets_a_speed_beside_the_peers_nearest():
    def rates(**by_batch):
        return [{"job": "sample", "batch": int(size[1:]), "images_per_s": rate} for size, rate in by_batch.items()]

    rows = [
        {"check": "device", "device": "1 x H100", "rehearsal": False},
        {"check": "peer", "rates": rates(_1=1, _256=50)},
    ]
    text = doc_rows([*rows, {"check": "speed:fast", "rates": rates(_2048=1700)}])
    assert [cell.strip() for cell in text.splitlines()[-1].split("|")[3:-1]] == ["1,700.00", "50.00", "34.00"]


@pytest.mark.parametrize(("rate", "temperature"), [(0.02, 1), (0, 1), (0.02, 0)])
def test_a_family_passes_only_if_it_learns_and_samples_as_it_scores(data, tmp_path, monkeypatch, rate, temperature):
    monkeypatch.setattr(it.Run, "sample", partialmethod(it.Run.sample, temperature=temperature))
    row = Checks(str(data), tmp_path, rehearsal=True).family("cifar10_paper", {"optimizer.learning_rate": rate})
    assert row["ok"] == (rate > 0 and temperature == 1)


def test_kernels_and_bytes_are_counted_through_loops_and_fusions():
    program = Program("""
%update (ring: f32[100,8], row: f32[1,8], at: s32[]) -> f32[100,8] {
  %ring = f32[100,8]{1,0} parameter(0)
  %row = f32[1,8]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %new = f32[100,8]{1,0} dynamic-update-slice(%ring, %row, %at, %at)
}
%body (ring: f32[100,8], row: f32[1,8], at: s32[]) -> f32[100,8] {
  %ring = f32[100,8]{1,0} parameter(0)
  %row = f32[1,8]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %fused = f32[100,8]{1,0} fusion(%ring, %row, %at), kind=kLoop, calls=%update
}
ENTRY %main (x: bf16[4,4]) -> bf16[4,4] {
  %x = bf16[4,4]{1,0} parameter(0)
  %known = (s32[]) while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"7"}}
  %unknown = (s32[]) while(%x), condition=%c, body=%body
  ROOT %y = (bf16[4,4]{1,0}, s8[999]{0}) custom-call(%x, %x), custom_call_target="gemm"
}""")
    found = [(kernel.kind, kernel.launches, kernel.bytes_moved) for kernel in program.kernels()]
    assert found == [("dynamic-update-slice", 7, 68), ("dynamic-update-slice", 1, 68), ("gemm", 1, 96)]
    assert program.unknown_loops() == 1
