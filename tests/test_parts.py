"""Parts own their settings, and the checks that any part is held to."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import ROOT, TINY, noise, random_run

import image_transformer as it
from benchmarks.workloads import abstract_image_model, owned
from image_transformer.layers.kernels import tiling
from image_transformer.layers.patterns import rows
from image_transformer.model.distributions import ChannelMixture
from image_transformer.model.embeddings import Neighbourhood
from image_transformer.model.orders import Raster
from image_transformer.model.patterns import RowWindow
from image_transformer.settings import load_plugin, replace
from image_transformer.training.optimizers import is_hidden_matrix

SHAPE = (4, 5, 3)
PAPER = {"norm": "layer", "activation": "relu", "qk_norm": False, "biases": True, "initialisation": "xavier"}
PAPER["input_dropout"] = True


@pytest.fixture(autouse=True)
def own_kinds(monkeypatch):
    """What a test defines is gone after it."""
    for part in (it.Order, it.Embedding, it.AttentionPattern, it.Distribution, it.LossTerm, it.Optimizer):
        monkeypatch.setattr(part, "kinds", dict(part.kinds))


def configured(**settings):
    own = {f"model.{name}": value for name, value in settings.items()}
    return it.read_config(overrides=owned(TINY | own) | own)


def test_a_setting_that_no_chosen_kind_owns_is_refused_with_its_owner():
    with pytest.raises(it.UserError, match=r'block_length belongs to model.attention = "blocks_1d", which is not'):
        configured(block_length=7)
    with pytest.raises(it.UserError, match=r'belongs to optimizer.kind = "muon"'):
        it.read_config("cifar10_paper", {"optimizer.muon_learning_rate": 0.1})
    with pytest.raises(it.UserError, match=r'"small_image"'):
        configured(upscale_factor=4)
    assert configured(label_dropout=0) == configured()


def test_a_later_kind_keeps_the_settings_that_it_shares_and_drops_the_rest():
    model = it.read_config("cifar10_fast", {"model.distribution": "dmol", "model.attention": "full"}).model
    assert model.components == 10
    assert not {"mixture_width", "window_rows"} & model.values.keys()

    class Wide(it.Distribution, name="wide"):
        components: int = 50

    assert it.read_config("cifar10_fast", {"model.distribution": "wide"}).model.components == 50


def test_a_style_gives_defaults_that_each_switch_overrides_alone(run):
    paper = configured(style="paper").model.values
    assert paper.items() >= PAPER.items()
    assert configured(style="paper", qk_norm=True).model.values == paper | {"qk_norm": True}
    swept = it.read_config(overrides={"model.style": "paper"}, base=configured(activation="gelu"))
    assert swept.model.values == paper | {"activation": "gelu"}
    assert it.read_config(run.folder.config_file, {"model.style": "paper"}).model.values.items() >= PAPER.items()


@pytest.mark.parametrize("switch", PAPER)
def test_each_switch_acts_alone_and_all_of_them_are_the_papers_style(switch):
    def behaviour(**settings):
        if switch == "initialisation":
            return type(run.model)(run.config.model.replace(settings), run.image_shape, nnx.Rngs(0)).bits(batch)
        return jax.jit(random_run("raster", dropout=0.3, **settings).model.bits)(batch, keys)

    run = random_run("raster")
    batch, keys = {"images": jnp.asarray(noise(2, run.image_shape))}, jax.random.split(jax.random.key(0), 2)
    assert (behaviour(**{switch: PAPER[switch]}) != behaviour()).any()
    np.testing.assert_array_equal(behaviour(**PAPER), behaviour(style="paper"))


def test_a_kinds_settings_are_checked_and_reach_it():
    class Dilated(it.AttentionPattern, name="dilated"):
        gaps: tuple[int, ...] = (1,)
        side: Literal["left", "right"] = "left"
        lookback: int = 9
        table: ClassVar[dict] = {}

    pattern = configured(attention="dilated", gaps=[1, 4], lookback=5).model.part("attention")(None)
    assert (pattern.gaps, pattern.lookback, Dilated.gaps) == ((1, 4), 5, (1,))
    for settings, message in [
        ({"gaps": [1, "a"]}, "Each of model.gaps must be a whole number"),
        ({"side": "lfet"}, "Did you mean left"),
        ({"lookbak": 3}, "Did you mean model.lookback"),
        ({"table": 3}, "no setting 'model.table': in Dilated it needs both"),
    ]:
        with pytest.raises(it.UserError, match=message):
            configured(attention="dilated", **settings)


def test_a_name_or_a_setting_that_is_taken_is_refused(tmp_path):
    with pytest.raises(it.UserError, match="'raster' is taken"):
        type("Raster", (it.Order,), {}, name="raster")

    class Wide(it.Order, name="wide"):
        width: int = 3

    class Round(it.Order, name="round"):
        radius: float = 0.5

    for name, key in (("wide", "model.width"), ("round", "model.radius")):
        with pytest.raises(it.UserError, match=f"declares {key}, which is taken"):
            configured(order=name)
    with pytest.raises(it.UserError, match="takes a Python file"):
        load_plugin(tmp_path / "missing.py")


ORDERS = {
    "backwards": lambda row, column: -(row * 100 + column),
    "columns": lambda row, column: column,
    "checkerboard": lambda row, column: (row + column) % 2,
    "outwards": lambda row, column: np.hypot(row - 1.7, column - 2.2),
}


@pytest.mark.parametrize("name", ORDERS)
def test_any_order_is_sound_with_the_default_parts_and_each_pixel_sees_those_beside_it(name):
    type("Mine", (Raster if name == "backwards" else it.Order,), {"step": staticmethod(ORDERS[name])}, name=name)
    it.check(configured(order=name), SHAPE)
    order = configured(order=name).model.part("order")(SHAPE)
    assert ((order.neighbours(order.within(1)) >= 0).any(1) == (order.steps > 0)).all()


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        (lambda query, key: (key <= query + 1) & (key > query - 3), "sees the future, at query 0 and key 1"),
        (lambda query, key: key <= query, "beyond its lookback of 4, at query 5 and key 0"),
        (lambda query, key: (key < query) & (key > query - 3), "hides a token from itself"),
        (lambda query, key: 1 * (key == query), "booleans"),
        (lambda query, key: np.equal(key, query), "must take JAX arrays too"),
    ],
)
def test_a_faulty_pattern_is_refused_when_the_model_is_built(visible, message):
    type("Mine", (it.AttentionPattern,), {"visible": staticmethod(visible), "lookback": 4}, name="mine")
    with pytest.raises(it.UserError, match=message):
        abstract_image_model(configured(attention="mine"), SHAPE, ())


def test_a_leak_at_one_query_of_a_long_sequence_is_refused_before_it_is_used():
    class Rare(it.AttentionPattern, name="rare"):
        lookback = 0

        def visible(self, query, key):
            return (key == query) | ((query == 20001) & (key == 20002))

    with pytest.raises(it.UserError, match="sees the future, at query 20001"):
        model = nnx.merge(*abstract_image_model(configured(attention="rare"), (200, 200, 1), ()))
        nnx.eval_shape(lambda model: model.bits({"images": jnp.zeros((1, 200, 200, 1), "uint8")}), model)


@pytest.mark.slow
def test_the_check_finds_each_kind_of_fault():
    class Peeking(ChannelMixture, name="peeking"):
        def log_probs(self, context, values, channel):
            return jax.nn.log_softmax(super().log_probs(context, values, channel) * (1 + values[..., 2:] / 999))

    class Heavy(ChannelMixture, name="heavy"):
        def log_probs(self, context, values, channel):
            return super().log_probs(context, values, channel) + 0.01

    class Flattering(ChannelMixture, name="flattering"):
        def log_likelihood(self, context, values, channel):
            return super().log_likelihood(context, values, channel) * 0.9

    class Forgetful(Neighbourhood, name="forgetful"):
        def __call__(self, tokens, positions):
            embedded = super().__call__(tokens, positions)
            return embedded._replace(guess=embedded.guess + jnp.arange(embedded.guess.shape[1])[:, None])

    class OneLeak(Neighbourhood, name="one_leak"):
        def __call__(self, tokens, positions):
            embedded, here = super().__call__(tokens, positions), rows(np.arange(len(self.order)) == 7, positions)
            return embedded._replace(guess=embedded.guess + here[:, None] * tokens[:, -1:] / 100)

    for settings, message in [
        ({"distribution": "peeking"}, "not causal"),
        ({"embedding": "one_leak"}, "not causal.*at row 1, column 2"),
        ({"distribution": "heavy"}, "does not sum to one"),
        ({"distribution": "flattering"}, "log_likelihood that differs"),
        ({"embedding": "forgetful"}, "KV cache unlike its forward pass"),
    ]:
        with pytest.raises(it.UserError, match=message):
            it.check(configured(order="raster", **settings), SHAPE)


def test_a_constant_array_is_not_silently_trained():
    class Weighted(it.Distribution, name="weighted"):
        def __init__(self, config, order, rngs):
            self.weights = np.ones(3, "f")

    with pytest.raises(it.UserError, match=r"distribution.weights is no nnx.Param"):
        abstract_image_model(configured(distribution="weighted"), SHAPE, ())


@pytest.mark.slow
def test_a_loss_term_with_weights_trains_them_and_is_dropped_by_fine_tuning(config, tmp_path):
    class Probe(it.LossTerm, name="probe"):
        def __init__(self, config, order, rngs):
            self.level = nnx.Param(jnp.zeros(()))

        def __call__(self, model, outputs):
            return jnp.square(self.level[...] - jax.lax.stop_gradient(outputs.bits).mean((1, 2, 3))) / 100

    run = it.train(replace(config, {"model.loss_terms": "probe"}), tmp_path / "a")
    assert run.model.loss_terms["probe"].level[...] > 0.01
    assert run.metrics[-1]["train_loss"] > run.metrics[-1]["train_bits_per_dim"] + 0.1
    assert "train_loss" not in it.train(config, tmp_path / "b", tmp_path / "a").metrics[-1]


def test_mistakes_that_would_be_silent_are_refused(tmp_path):
    @dataclass
    class Lion(it.Optimizer, name="dataclass_lion"):
        momentum: float = 0.9

    class Misnamed(it.LossTerm, name="misnamed"):
        def loss(self, model, outputs): ...

    type(
        "Shuffled",
        (it.Order,),
        {"step": lambda self, row, column: np.random.default_rng().random(len(row))},
        name="shuffled",
    )
    for settings, message in [
        ({"optimizer.kind": "dataclass_lion"}, "needs no @dataclass"),
        ({"model.loss_terms": "misnamed"}, "does nothing"),
        ({"model.order": "shuffled"}, "the same ones every time"),
    ]:
        with pytest.raises(it.UserError, match=message):
            abstract_image_model(it.read_config(overrides=settings), SHAPE, ())

    source = "from __future__ import annotations\nimport image_transformer as it\n"
    source += "class Mine(it.Order, name='mine'):\n    layer: Unknown\n    turns: int = 2\n"
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
    load_plugin(tmp_path / "first.py")
    assert configured(order="mine", turns=3).model.turns == 3
    with pytest.raises(it.UserError, match="'mine' is taken"):
        load_plugin(tmp_path / "second.py")


def test_a_pattern_does_not_take_the_cached_mask_of_another_order():
    class SameRow(RowWindow):
        def visible(self, query, key):
            return super().visible(query, key) & (self.order.place(query)[0] == self.order.place(key)[0])

    columns = type("Columns", (it.Order,), {"step": lambda self, row, column: 6 * column + row})
    by_rows, by_columns = (tiling(SameRow(order((6, 6, 1))), 36).mask.sum() for order in (Raster, columns))
    assert by_rows != by_columns


def test_muon_leaves_convolutions_to_adam():
    kernels = {"convolution": {"kernel": np.zeros((3, 3, 4, 8))}, "linear": {"kernel": np.zeros((4, 8))}}
    assert jax.tree.leaves(is_hidden_matrix(kernels)) == [False, True]


def test_the_readmes_order():
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {"__name__": __name__})
    it.check(configured(order="strips", strip_width=2), SHAPE)
    assert configured(order="strips", strip_width=2).model.part("order")((2, 3, 1)).tokens.tolist() == [
        [0, 1, 4],
        [2, 3, 5],
    ]
