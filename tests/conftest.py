import json
import os
from pathlib import Path

# The GPU's tests run in processes of their own, with the precision and the optimisations that users get.
os.environ.setdefault("USERS_ENVIRONMENT", json.dumps(dict(os.environ)))

# Set before JAX starts, and inherited by the commands that tests launch. Tiny models spend their time compiling.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those commands would compile JAX's source again

from image_transformer.commands.command_line import compile_quickly

compile_quickly()

import jax
import jaxtyping
import pytest

# Every call in these packages has the shapes and types of its arrays checked against its annotations.
jaxtyping.install_import_hook(["image_transformer.layers", "image_transformer.model"], "shapes.checked")

from tiny import TINY, write_splits

import image_transformer as it
from image_transformer import devices


def pytest_addoption(parser):
    default = Path(__file__).parent / "reference"
    parser.addoption("--reference-dir", type=Path, default=default, help="recordings for test_reference.py")
    parser.addoption("--kills", type=int, default=3, help="how often test_resuming.py kills one run")


@pytest.fixture(scope="session", autouse=True)
def temporary_caches(tmp_path_factory):
    os.environ["IMAGE_TRANSFORMER_CACHE"] = str(tmp_path_factory.getbasetemp() / "prepared")
    base = tmp_path_factory.getbasetemp()
    cache = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")  # workers share it
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)


@pytest.fixture
def key_counts(monkeypatch):
    """How many keys each call of cuDNN's attention is given."""
    counts, attention = [], jax.nn.dot_product_attention

    def noting(queries, keys, *rest, **options):
        counts.append(keys.shape[1])
        return attention(queries, keys, *rest, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    return counts


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("data"), train=40, validation=6, test=11)


@pytest.fixture(scope="session")
def config(data):
    return it.read_config(overrides=TINY | {"data.source": str(data), "train.steps": 12, "model.dropout": 0.1})


@pytest.fixture(scope="session")
def run(config, tmp_path_factory):
    return it.train(config, tmp_path_factory.mktemp("run"))
