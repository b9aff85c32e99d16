import numpy as np
import pytest
from tiny import noise

from image_transformer import UserError
from image_transformer.data import photos
from image_transformer.data.dataset import Dataset, Split


def carved(images):
    splits = Dataset("somewhere", {"all": Split.of(images)}).splits()
    return {name: {image.tobytes() for image in split[:]["images"]} for name, split in splits.items()}


def test_carved_splits_are_disjoint_and_stay_put_when_images_are_added():
    images = noise(1500, (2, 2, 3))
    before, after = carved(images[:1000]), carved(np.concatenate([images, images])[::-1])
    assert sum(map(len, after.values())) == 1500
    assert all(before[name] < after[name] for name in ("train", "validation", "test"))
    assert 15 < len(after["validation"]) < 45


def test_three_different_images_are_enough():
    assert [len(split) for split in carved(noise(3)).values()] == [1, 1, 1]
    with pytest.raises(UserError, match="too few different images"):
        carved(noise(2).repeat(5, 0))


def test_no_pixel_of_the_photos_is_in_two_splits(monkeypatch):
    numbered = np.arange(96 * 451).reshape(96, 451, 1).repeat(3, 2)
    for name in ("astronaut", "chelsea", "coffee", "immunohistochemistry"):
        monkeypatch.setattr(photos.skimage.data, name, lambda: numbered)
    pixels = [np.unique(images) for images in photos.read_photos().values()]
    assert len(np.unique(np.concatenate(pixels))) == sum(map(len, pixels))
