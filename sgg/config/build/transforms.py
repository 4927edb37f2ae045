"""Building the preprocessing and the augmentation of images from the config."""

from sgg.config.load import Config
from sgg.data.samples import SampleMaker
from sgg.data.transforms import Augmentation, Preprocessing
from sgg.models.base import Model


def build_preprocessing(config: Config, *, training: bool = False) -> Preprocessing:
    """Return the resizing, normalisation and padding for training or for testing."""
    settings = config.INPUT
    return Preprocessing(
        short_sides=settings.MIN_SIZE_TRAIN if training else (settings.MIN_SIZE_TEST,),
        longest_side=settings.MAX_SIZE_TRAIN if training else settings.MAX_SIZE_TEST,
        bgr255=settings.TO_BGR255,
        mean=settings.PIXEL_MEAN,
        std=settings.PIXEL_STD,
        pad_multiple=max(config.DATALOADER.SIZE_DIVISIBILITY, 1),
    )


def build_augmentation(config: Config) -> Augmentation:
    """Return the flips and the colour jitter of training."""
    settings = config.INPUT
    return Augmentation(
        horizontal_flip=settings.HORIZONTAL_FLIP_PROB_TRAIN,
        vertical_flip=settings.VERTICAL_FLIP_PROB_TRAIN,
        brightness=settings.BRIGHTNESS,
        contrast=settings.CONTRAST,
        saturation=settings.SATURATION,
        hue=settings.HUE,
    )


def build_sample_maker(model: Model, transform: Preprocessing, as_original: bool) -> SampleMaker:
    """Return the `SampleMaker` that gives `model` the inputs that it reads."""
    pixels, images = model.needs_pixels, model.detector.needs_photos
    return SampleMaker(model.vocabulary, transform, pixels, as_original, images)
