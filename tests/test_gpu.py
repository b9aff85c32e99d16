"""The checks of benchmarks.accelerator on a real GPU. Each has a process of its own, set up as a user's is."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import filelock
import pytest
from tiny import ROOT

pytestmark = pytest.mark.gpu
FAMILIES = ["cifar10_paper", "cifar10_paper_upscale_2d", "cifar10_fast", "cifar10_fast+float32"]


def python(*arguments):
    environment = json.loads(os.environ["USERS_ENVIRONMENT"])
    return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, text=True)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """JAX takes most of the card's memory, so the workers take turns."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        if not find_spec("jax_plugins") or python("-c", "import jax; print(jax.default_backend())").strip() != "gpu":
            pytest.skip("no GPU")
        yield


@pytest.mark.parametrize("check", ["device", "kernels", "causality", "prove", *(f"family:{name}" for name in FAMILIES)])
def test_on_a_gpu(gpu, check, tmp_path):
    row = json.loads(python("-m", "benchmarks.checks", check, "--data", "photos", "--out", tmp_path))
    assert row["ok"], row
