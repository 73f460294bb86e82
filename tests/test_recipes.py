import pickle

import build
import numpy as np
import pytest
import torch
from builders import error, run
from cifar import read_cifar
from PIL import Image

from faqonnx import InputError


def samples(classes):
    return np.random.default_rng(0).integers(256, size=(classes, 3, 32, 32), dtype=np.uint8), np.arange(classes)


def write_cifar(folder, form, classes):
    planes, labels = samples(classes)
    (folder / "archive").mkdir(parents=True)
    for part, stem in zip(
        ("train", "test"), ("data_batch_1", "test_batch") if classes == 10 else ("train", "test"), strict=True
    ):
        rows = planes.reshape(classes, -1)
        if form == "python":
            keys = (
                {"labels": labels.tolist()}
                if classes == 10
                else {"fine_labels": labels.tolist(), "coarse_labels": [0] * 100}
            )
            (folder / "archive" / stem).write_bytes(pickle.dumps({"data": rows} | keys))
        elif form == "binary":
            np.column_stack([labels // 5] * (classes == 100) + [labels, rows]).astype(np.uint8).tofile(
                folder / f"{stem}.bin"
            )
        else:
            for picture, label in zip(planes, labels, strict=True):
                (folder / part / f"class{label:03}").mkdir(parents=True)
                Image.fromarray(picture.transpose(1, 2, 0)).save(folder / part / f"class{label:03}" / "a.PNG")
    return folder


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", ["python", "binary", "pictures"])
def test_every_form_of_cifar_gives_the_same_samples(tmp_path, form, classes):
    found = read_cifar(write_cifar(tmp_path, form, classes), "test", classes)
    assert sorted(found["labels"]) == list(range(classes))
    assert np.array_equal(found["images"].transpose(0, 3, 1, 2), samples(classes)[0][found["labels"]])
    with pytest.raises(InputError, match=f"has {classes} classes"):
        read_cifar(tmp_path, "train", 110 - classes)


def test_a_pickle_that_is_not_arrays_is_refused(tmp_path):
    (tmp_path / "test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match="no CIFAR file"):
        read_cifar(tmp_path, "test", 10)


@pytest.mark.parametrize(
    ("name", "published"),  # by torchvision, for 1,000 classes
    [("alexnet", 61_100_840), ("vgg16", 138_357_544), ("resnet50", 25_557_032), ("mobilenetv2-cifar10", 3_504_872)],
)
def test_a_network_has_its_published_size(name, published):
    with torch.device("meta"):
        network = build.RECIPES[name].network(1000)
        assert network(torch.zeros(2, 3, 224, 224)).shape == (2, 1000)
    assert sum(each.numel() for each in network.parameters()) == published


def test_a_recipe_trains_from_a_checkpoint_and_exports_what_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    torch.manual_seed(1)
    network, x = build.RECIPES["vgg11-cifar10"].network(10).eval(), torch.randn(2, 3, 32, 32)
    torch.save({"net": {f"module.{name}": each for name, each in network.state_dict().items()}}, tmp_path / "given.pt")
    data, given = write_cifar(tmp_path / "data", "binary", 10), str(tmp_path / "given.pt")
    for epochs in (0, 1):
        assert set(build.build("vgg11-cifar10", data, given, epochs)["accuracy"]) == {"float", "int8"}
        assert (error(run(tmp_path / "cache/vgg11-cifar10.onnx", x.numpy()), network(x).detach().numpy()) < 1e-4) == (
            epochs == 0
        )
    with pytest.raises(InputError, match=r"has no conv1\.weight"):
        build.build("resnet18-cifar10", data, given, 0)


def test_damaged_files_and_pictures_of_another_size_are_refused(tmp_path):
    (write_cifar(tmp_path / "cut", "binary", 10) / "test_batch.bin").write_bytes(bytes(5000))
    for file in write_cifar(tmp_path / "large", "pictures", 10).glob("test/*/*"):
        Image.new("RGB", (64, 64)).save(file)
    for name, cause in (("cut", "is damaged"), ("large", "32 x 32")):
        with pytest.raises(InputError, match=cause):
            read_cifar(tmp_path / name, "test", 10)
