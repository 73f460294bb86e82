import json

import numpy as np
import pytest
from PIL import Image

from faqonnx import Dataset, InputError
from faqonnx.data.signature import Input, Signature

NOISE = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)


def taking(side=None):
    return Signature((Input("x", np.dtype(np.float32), (None, 3, side, side)),), one_by_one=False)


def pixels(dataset, side=None):
    return [row.transpose(1, 2, 0) for batch in dataset.batches(taking(side)) for row in batch.inputs["x"]]


def labels(dataset):
    return [int(label) for batch in dataset.batches(taking(2)) for label in batch.labels]


def paint(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), (shade,) * 3).save(path)


def configured(folder, processor, picture=NOISE, **keys):
    (folder / "config.json").write_text(json.dumps({"image_processor_type": processor, **keys}))
    Image.fromarray(picture).save(folder / "a.png")
    return Dataset.load(folder, folder / "config.json")


def drawing(mode, ink):
    """A diagonal line whose colour is stored under the transparent pixels too."""
    line = np.eye(4, dtype=np.uint8)
    if mode == "P":
        image = Image.fromarray(line)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
        return image
    return Image.fromarray(np.dstack([np.full_like(line, ink)] * (len(mode) - 1) + [line * 255]))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_picture_is_laid_on_white_unless_that_hides_it(tmp_path, mode):
    drawing(mode, 0).save(tmp_path / "a.png")
    dataset = Dataset.load(tmp_path, "raw")
    assert np.array_equal(pixels(dataset)[0], np.dstack([255 - 255 * np.eye(4)] * 3))
    assert dataset.notes == ["Transparent pictures were laid on a white background."]
    drawing(mode, 255).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png is transparent"):
        pixels(dataset)


def test_an_opaque_alpha_channel_changes_nothing(tmp_path):
    Image.fromarray(NOISE).convert("RGBA").save(tmp_path / "a.png")
    dataset = Dataset.load(tmp_path, "raw")
    assert (np.array_equal(pixels(dataset)[0], NOISE), dataset.notes) == (True, [])


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "webp"])
def test_a_damaged_picture_is_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(NOISE).save(path)
    whole = path.read_bytes()
    damaged = [whole[:end] for end in (0, 10, 40, len(whole) // 2)]
    if suffix == "png":  # it has checksums, so any changed byte shows
        damaged += [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in [*range(50), 4000]]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"Cannot read the picture .*a\.{suffix}"):
            pixels(Dataset.load(tmp_path, "raw"))


def test_linked_folders_are_read_once_and_what_is_skipped_is_named(tmp_path):
    root = tmp_path / "data"
    for name in ("data/ant/1.png", "more/2.png", "bees/3.png"):
        paint(tmp_path / name)
    links = {"ant/more": "more", "ant/same": "more", "bee": "bees", "ant/up": "data", "top": "."}
    for name, target in links.items():
        (root / name).symlink_to(tmp_path / target)
    for name in ("ant/4.heic", "ant/Thumbs.db", "ant/._1.png"):
        (root / name).write_bytes(b"")
    dataset = Dataset.load(root, "raw")
    assert (labels(dataset), dataset.source.class_folders) == ([0, 0, 1], 2)
    assert [note.split(": ")[-1] for note in dataset.notes] == ["ant/4.heic.", "ant/same, ant/up, top."]
    (root / "cat").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="cat is a link that leads nowhere"):
        Dataset.load(root, "raw")


def test_classes_are_numbered_by_code_point(tmp_path):
    for shade, name in enumerate(["10", "2", "Zebra", "_x", "ant", "ant-eater", "fox", "e\u0301lan"]):
        paint(tmp_path / name / "a.png", shade)
    dataset = Dataset.load(tmp_path, "raw")
    assert labels(dataset) == [picture.max() for picture in pixels(dataset)] == list(range(8))


@pytest.mark.parametrize(
    "rows", ["a.png,cat\nb.png,dog", "a.png,1,2,3,4\na.png,5,6,7,8\nb.png,1,1,2,2", "a.png\nb.png"]
)
def test_a_table_of_unusable_labels_still_lists_pictures_for_calibration(tmp_path, rows):
    for shade, name in enumerate("abc"):
        paint(tmp_path / f"{name}.png", shade)
    (tmp_path / "labels.csv").write_text(rows)
    dataset = Dataset.load(tmp_path, "raw")
    assert [picture.max() for picture in pixels(dataset.without_labels())] == [0, 1]
    assert dataset.notes == [f"In {tmp_path}, 1 entry was skipped, since it is not in labels.csv: c.png."]
    with pytest.raises(InputError, match="line 1"):
        labels(dataset)


def halves(values):
    return (values - 0.5) / 0.5


def imagenet(values):
    return (values - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


# The sizes and corners are worked out by hand, and the results agree with those of transformers 5.27.
@pytest.mark.parametrize(
    ("processor", "keys", "resized", "corner", "side", "normalise"),
    [
        ("ViTImageProcessor", {"size": 20, "resample": 3}, (20, 20), (0, 0), 20, halves),
        ("ViTImageProcessorFast", {"do_resize": False}, (45, 70), (0, 0), None, halves),
        ("DeiTFeatureExtractor", {"size": 23, "crop_size": 20}, (23, 23), (1, 1), 20, halves),
        ("DeiTImageProcessor", {"do_resize": False, "crop_size": 30}, (45, 70), (7, 20), 30, halves),
        ("LevitImageProcessor", {"size": 28, "crop_size": 28}, (32, 49), (2, 10), 28, imagenet),
        ("EfficientNetImageProcessor", {"size": 20}, (20, 20), (0, 0), 20, lambda x: halves(x) / 0.5),
        (
            "EfficientNetImageProcessor",
            {"size": 20, "rescale_offset": True, "rescale_factor": 2 / 255, "do_normalize": None, "include_top": False},
            *((20, 20), (0, 0), 20, lambda x: 2 * x - 1),
        ),
        (
            "MobileViTFeatureExtractor",
            {"size": 24, "crop_size": 20, "do_flip_channels": True},
            *((24, 37), (2, 8), 20, lambda x: x[..., ::-1]),
        ),
        ("ConvNextImageProcessor", {"size": 21}, (24, 37), (1, 8), 21, halves),
        ("PoolFormerImageProcessor", {"size": 18, "crop_size": 18}, (20, 31), (1, 6), 18, imagenet),
        ("DetrImageProcessor", {"size": 30, "max_size": 35, "resample": 3}, (22, 35), (0, 0), None, imagenet),
    ],
)
def test_a_processor_takes_transformers_steps(tmp_path, processor, keys, resized, corner, side, normalise):
    dataset = configured(tmp_path, processor, **keys)
    whole = np.asarray(Image.fromarray(NOISE).resize(resized[::-1], Image.Resampling.BICUBIC))
    expected = normalise(whole[corner[0] :, corner[1] :][:side, :side] / 255)
    for data in (dataset, Dataset.load({"images": NOISE[None]}, tmp_path / "config.json")):
        for model_side in (side, None):
            np.testing.assert_allclose(pixels(data, model_side)[0], expected, atol=1e-5)
    assert dataset.notes == []


def test_a_processor_also_crops_a_picture_of_the_models_size(tmp_path):
    dataset = configured(tmp_path, "DeiTImageProcessor", NOISE[:4, :4], size=8, crop_size=4, resample=0)
    expected = halves(NOISE[1:3, 1:3].repeat(2, 0).repeat(2, 1) / 255)
    np.testing.assert_allclose(pixels(dataset, 4)[0], expected, atol=1e-5)


def test_a_config_is_scaled_to_the_models_size_with_a_note(tmp_path):
    dataset = configured(tmp_path, "DeiTImageProcessor", NOISE[:8, :8], size=16, crop_size=8)
    np.testing.assert_allclose(pixels(dataset, 4)[0], halves(NOISE[2:6, 2:6] / 255), atol=1e-5)
    assert "scaled to the model's 4 x 4" in dataset.notes[0]


@pytest.mark.parametrize(
    ("processor", "keys", "cause"),
    [
        ("DonutImageProcessor", {}, "DonutImageProcessor, which is not implemented"),
        ("DetrImageProcessor", {"pad_size": {"height": 8, "width": 8}}, "sets pad_size"),
        ("ViTImageProcessor", {"size": {"max_height": 8, "max_width": 8}}, "max_height, max_width is not implemented"),
        ("ViTImageProcessor", {"size": "224"}, "'224' is not written as a whole number"),
        ("ViTImageProcessor", {"do_resize": False}, r"a\.png at 45 x 70, but the model takes 8 x 8"),
        (None, {"image_mean": 0.5, "image_std": 0.5, "size": 8, "do_resize": False}, "45 x 70"),
        (None, {"mean": 0.5, "std": 0.5, "crop_mode": "border"}, "crop_mode border"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, processor, keys, cause):
    with pytest.raises(InputError, match=cause):
        pixels(configured(tmp_path, processor, **keys), 8)
