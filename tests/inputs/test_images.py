import numpy as np
import pytest
from PIL import ExifTags, Image

import gpufsa
from tests.harness import Model

RGB = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def read(tmp_path):
    def read(image, shape=("n", "h", "w", 3), dtype=np.uint8, suffix="png", copies=1, save=None, **options):
        model = Model()
        model.add("Identity", model.input(np.zeros(1, dtype), shape))
        path = tmp_path / f"photo.{suffix}"
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **save or {})
        return gpufsa.read_inputs(model.proto(), [path] * copies, **options)["x0"]

    return read


def test_the_model_decides_the_layout(read):
    planes = RGB.transpose(2, 0, 1)
    np.testing.assert_array_equal(read(RGB, [1, 6, 5, 3]), RGB[None], strict=True)
    np.testing.assert_array_equal(read(RGB, ["n", 3, 6, 5], copies=2), [planes, planes])
    np.testing.assert_array_equal(read(RGB, [3, 6, 5]), planes, strict=True)
    np.testing.assert_array_equal(read(RGB, ["n", "c", "h", "w"]), [planes])
    np.testing.assert_array_equal(read(RGB, ["n", "h", "w", "channels"]), [RGB])
    np.testing.assert_array_equal(read(GREY, [1, 1, 6, 5]), [[GREY]])


def test_floats_are_scaled_and_normalised(read):
    mean, std = [0.1, 0.2, 0.3], [0.5]
    expected = ((RGB / 255 - mean) / std).astype(np.float32).transpose(2, 0, 1)[None]
    np.testing.assert_allclose(read(RGB, [1, 3, 6, 5], np.float32, mean=mean, std=std), expected, strict=True)


def test_grey_palette_and_sixteen_bits(read):
    palette = Image.fromarray(RGB).quantize(256)
    np.testing.assert_array_equal(read(palette)[0], RGB)
    for grey in (GREY, GREY.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read(grey)[0], np.dstack([GREY] * 3))


def test_transparent_pixels_are_white_unless_the_model_takes_alpha(read):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    rgba = np.dstack([RGB, alpha])
    np.testing.assert_array_equal(read(rgba)[0], np.where(alpha[..., None], RGB, 255))
    np.testing.assert_array_equal(read(rgba, [1, 6, 5, 4])[0], rgba)


def test_a_jpeg_is_turned_upright(read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = read(RGB, suffix="JPG")[0]
    np.testing.assert_array_equal(read(RGB, suffix="JPG", save={"exif": exif})[0], np.rot90(stored, -1))


def test_the_centre_is_cropped_and_scaled(read):
    wide = np.zeros((40, 120), np.uint8)
    wide[:, 20:100] = 200
    assert (
        read(wide, ["n", 1, "h", "w"], shapes={"h": 8, "w": 8}).tolist()
        == np.full((1, 1, 8, 8), 200).tolist()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": [1, 10]}, "takes uint8 1x10, which is not an image"),
        ({"shape": [1, 7, 8, 8]}, "no axis has 1, 3 or 4 channels"),
        ({"shapes": {"h": 0}}, "no pixels"),
        ({"mean": [0.5]}, "raw uint8"),
        ({"dtype": np.float32, "mean": [1, 2]}, "2 values, but the model takes 3 channels"),
        ({"dtype": np.float32, "std": [0]}, "zero"),
        ({"save": {"format": "BMP"}}, "cannot be read as an image"),
    ],
)
def test_what_does_not_fit_is_named(read, options, cause):
    with pytest.raises(gpufsa.InputError, match=cause):
        read(RGB, **options)
