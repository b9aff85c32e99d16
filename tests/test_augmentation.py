from itertools import permutations

import jax
import numpy as np
import pytest
from tiny import noise, random_run

import image_transformer as it
from image_transformer.model.conditioners import transform
from image_transformer.settings import replace


def transformed(image, share, count=1500):
    keys = jax.random.split(jax.random.key(0), count)
    return map(np.asarray, jax.jit(jax.vmap(transform, (None, 0, None)))(image, keys, share))


@pytest.mark.parametrize(("shape", "count"), [((4, 4, 3), 48), ((4, 6, 3), 24), ((4, 4, 1), 8)])
def test_every_turn_flip_and_channel_order_occurs_and_is_told_apart(shape, count):
    image = noise(1, shape)[0]
    turned = [np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4)]
    expected = {x[..., order].tobytes() for x in turned if x.shape == shape for order in permutations(range(shape[2]))}
    images, traits = transformed(image, share=1)
    pairs = {(x.tobytes(), told.tobytes()) for x, told in zip(images, traits, strict=True)}
    assert {x for x, _ in pairs} == expected
    assert len(pairs) == len({told for _, told in pairs}) == count
    assert (images[~traits.any(1)] == image).all()


def test_the_rest_of_the_share_is_left_alone():
    _, traits = transformed(noise(1, (4, 4, 3))[0], share=0.25)
    assert traits.any(1).mean() == pytest.approx(0.25 * 47 / 48, abs=0.04)


def test_training_scores_the_changed_image_given_the_change_and_scoring_the_image_itself():
    run = random_run("raster", "small_image", augmentation=0.5)
    images, keys = noise(8, run.image_shape), jax.random.split(jax.random.key(0), 8)
    tokens = jax.jit(lambda: run.model.forward({"images": jax.numpy.asarray(images)}, keys)[1])()
    changed = run.model.order.to_images(np.asarray(tokens, np.uint8))
    same = (changed == images).all((1, 2, 3))
    assert 0 < same.sum() < 8
    told, untold = (
        jax.jit(lambda: run.model.loss({"images": jax.numpy.asarray(images)}, keys))(),
        run.bits(changed).mean((1, 2, 3)),
    )
    np.testing.assert_array_equal(np.isclose(told, untold, rtol=1e-5), same)


@pytest.mark.slow
def test_its_figures_are_labelled(run, config, tmp_path):
    augmented = it.train(replace(config, {"model.augmentation": 1}), tmp_path)
    assert "trained with augmentation" in str(it.evaluate(augmented))
    assert "augment" not in str(it.evaluate(run))


def test_mirroring_alone_gives_two_forms():
    image, keys = noise(1, (4, 4, 3))[0], jax.random.split(jax.random.key(0), 64)
    images, traits = jax.vmap(lambda key: transform(jax.numpy.asarray(image), key, 1.0, mirror_only=True))(keys)
    np.testing.assert_array_equal(images, np.where(traits[:, :1, None, None], image[:, ::-1], image))
    assert 16 < traits[:, 0].sum() == traits.sum() < 48
