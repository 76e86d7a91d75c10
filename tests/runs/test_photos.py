"""Frozen backbones: their features, their checksums, and runs that are trained on them."""

import json
import os
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.images import photos
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.data.images.dataset import Images
from bayesnn.data.images.wavelets import straightened
from bayesnn.data.mnist import load_images
from bayesnn.data.splitting import split_images
from bayesnn.data.tables.targets import read_targets
from bayesnn.files import checksum
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import defaults_for
from bayesnn.pipeline.fitting import fit_run
from bayesnn.pipeline.spec import RunSpec
from tests.helpers import write_photos

TRAIN = "train", "--data=photos", "--out=run", "--epochs=20", "--beta=1", "--no-progress"
PHOTO = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("RGB")


@pytest.fixture
def transformers():
    pytest.importorskip("timm")
    return pytest.importorskip("transformers")


@pytest.fixture
def vit(transformers):
    """A classifier, whose file has no pooler."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    config.initializer_range = 0.2
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for part in model, processor:
        part.save_pretrained("vit")
    return lambda photo: model.vit(**processor(photo, return_tensors="pt"))[0][:, 0]


@pytest.fixture
def save_tiny(transformers):
    """Saves a network of some type in `tiny`, and gives it with the pixels of `PHOTO`."""

    def save(kind, **options):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 4}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 1, "initializer_range": 0.2}
        config = transformers.AutoConfig.for_model(kind, **sizes, **options)
        model = transformers.AutoModel.from_config(config).eval()
        processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
        for part in model, processor:
            part.save_pretrained("tiny")
        return model, processor(PHOTO, return_tensors="pt").pixel_values

    return save


def features_of(name):
    return Extractor(Backbone(name=name)).features([PHOTO], 1)


@pytest.mark.slow
def test_a_folder_trains_and_predicts_by_the_networks_own_features(cli, vit):
    paths = write_photos("photos")
    Path("photos/red/cut.png").write_bytes(paths[0].read_bytes()[:60])
    assert "cut.png is not a readable image" in cli(*TRAIN, "--backbone=vit", "--epochs=150")
    run = bnn.open_run("run")
    assert_close(run.schema.encode_photos(paths[0]), vit(Image.open(paths[0])))
    with pytest.raises(bnn.InputError, match="encode_photos"):
        run.predict(torch.rand(1, 3, 16, 16))

    Image.new("RGB", (500, 300), "lime").save("photos/odd.jpg")
    for _ in range(2):
        assert "cut.png" in cli("predict", "run", "photos", "--out=new.csv")
    table = pd.read_csv("new.csv", index_col="file")
    assert table.unusual["odd.jpg"] == "yes"
    table = table.drop("odd.jpg")
    assert (table.prediction == table.index.str.split("/").str[0]).all()
    assert table.unusual.notna().mean() < 0.2

    Path("photos/odd.jpg").unlink()
    cli("evaluate", "run", "--num-samples=2", "--show-data")
    shown = json.loads(Path("run/metrics.json").read_text())["galleries"]["least_sure"][0]
    assert shown["name"].startswith(shown["label"])
    assert f'<img alt="{shown["label"]}"' in Path("run/report.html").read_text()


def test_a_backbone_that_moved_is_found_and_one_that_changed_is_refused(cli, vit):
    write_photos("photos")
    cli(*TRAIN, "--backbone=vit")
    Path("vit").rename("moved")
    predict = "predict", "run", "photos", "--out=new.csv"
    cli(*predict, fails_with="give its place with --backbone")
    cli(*TRAIN, "--resume", "--epochs=21")  # The cache has its features.
    cli(*predict, "--backbone=moved")
    settings = Path("moved/preprocessor_config.json")
    settings.write_text(settings.read_text().replace("0.5", "0.4"))
    cli(*predict, "--backbone=moved", fails_with="not the backbone that this run was trained on")


def test_a_hubs_model_stays_at_its_revision(cli, vit, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    write_photos("photos")
    cli(*TRAIN, "--backbone=maker/vit", fails_with="hf download maker/vit")
    cached = Path("hub/models--maker--vit")
    shutil.copytree("vit", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    cli(*TRAIN, "--backbone=maker/vit")
    assert bnn.open_run("run").schema.backbone.revision == "a" * 40
    (cached / "refs/main").write_text("b" * 40)
    cli("predict", "run", "photos", "--out=new.csv")


def test_a_backbones_code_is_never_run(cli, vit):
    write_photos("photos")
    Path("vit/custom.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "custom.C", "AutoModel": "custom.M"}
    Path("vit/config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    cli(*TRAIN, "--backbone=vit", fails_with="loads without its own code")
    Path("vit/model.safetensors").rename("vit/pytorch_model.bin")
    cli(*TRAIN, "--backbone=vit", fails_with="pickles are not loaded")
    assert not Path("ran").exists()


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_the_checksum_is_of_the_files_that_are_read(shard_size, vit, transformers):
    network = transformers.AutoModel.from_pretrained("vit")
    network.save_pretrained("copy", max_shard_size=shard_size)
    shutil.copy("vit/preprocessor_config.json", "copy")
    recorded = Extractor(Backbone(name="copy")).backbone
    shutil.copy("vit/model.safetensors", "copy/unused.safetensors")
    config = Path("copy/config.json")
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    Extractor(recorded)

    settings = json.loads(Path("copy/preprocessor_config.json").read_text()) | {"resample": 0}
    Path("copy/processor_config.json").write_text(json.dumps({"image_processor": settings}))
    with pytest.raises(bnn.InputError, match="not the backbone"):
        Extractor(recorded)
    Path("copy/processor_config.json").unlink()
    weights = max(Path("copy").glob("model*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(7).tobytes())
    with pytest.raises(bnn.InputError, match="not the backbone"):
        Extractor(recorded)


def test_loading_a_backbone_leaves_the_logging_of_transformers_as_it_was(vit, transformers):
    settings = transformers.logging
    settings.set_verbosity_warning()
    settings.enable_progress_bar()
    features_of("vit")
    assert settings.get_verbosity() == settings.WARNING
    assert settings.is_progress_bar_enabled()


def test_a_run_on_wavelets_takes_no_other_backbone():
    with pytest.raises(bnn.InputError, match="not the backbone"):
        Backbone(name="wavelets").moved_to("vit")


def test_a_masked_autoencoder_sees_the_whole_photo(save_tiny):
    model, pixels = save_tiny("vit_mae")
    model.config.mask_ratio = 0.0
    extractor = Extractor(Backbone(name="tiny"))
    features = extractor.features([PHOTO], 1)
    assert_close(features, model(pixels).last_hidden_state[:, 0])
    assert torch.equal(extractor.features([PHOTO], 1), features)


def test_without_a_class_token_the_features_are_a_mean(save_tiny):
    model, pixels = save_tiny("ijepa")
    assert_close(features_of("tiny"), model(pixels).last_hidden_state.mean(1))
    model, pixels = save_tiny("poolformer", hidden_sizes=[4] * 4, depths=[1] * 4, strides=[1] * 4)
    assert_close(features_of("tiny"), model(pixels).last_hidden_state.mean((2, 3)))


def test_runs_with_the_earlier_checksum_keep_their_features_or_are_refused(save_tiny):
    def recorded(model):
        files = "config.json", "preprocessor_config.json"
        settings = [Path("tiny", name).read_text() for name in files]
        return Backbone(name="tiny", checksum=checksum(settings, *model.state_dict().values()))

    model, pixels = save_tiny("ijepa")
    extractor = Extractor(recorded(model))
    assert_close(extractor.features([PHOTO], 1), model(pixels).last_hidden_state[:, 0])
    # Its features are cached apart from those of a new run.
    assert extractor.backbone != Extractor(Backbone(name="tiny")).backbone
    for layer in model.modules():  # As transformers 5.3 ordered them.
        for name, child in list(layer.named_children()):
            if name.startswith("layernorm_"):
                delattr(layer, name)
                setattr(layer, name, child)
    Extractor(earlier := recorded(model))
    save_tiny("ijepa")
    with pytest.raises(bnn.InputError, match="not the backbone"):
        Extractor(earlier)
    with pytest.raises(bnn.InputError, match="trained on random features"):
        Extractor(recorded(save_tiny("vit_mae")[0]))


def test_only_weights_that_the_features_use_are_needed(save_tiny):
    def remove(part):
        tensors = safetensors.torch.load_file("tiny/model.safetensors")
        kept = {name: tensor.clone() for name, tensor in tensors.items() if part not in name}
        assert len(kept) < len(tensors)
        safetensors.torch.save_file(kept, "tiny/model.safetensors")

    model, pixels = save_tiny("dinov2")
    remove("mask_token")
    assert_close(features_of("tiny"), model(pixels).pooler_output)
    remove("cls_token")
    with pytest.raises(bnn.InputError, match=r"no weights for embeddings\.cls_token"):
        features_of("tiny")


@pytest.mark.parametrize(
    ("change", "fault"), [(torch.rand_like, "other features each time"), (torch.zeros_like, "same")]
)
def test_random_or_constant_features_are_refused(change, fault, vit, transformers, monkeypatch):
    forward = transformers.ViTModel.forward
    monkeypatch.setattr(
        transformers.ViTModel,
        "forward",
        lambda self, pixel_values: forward(self, change(pixel_values)),
    )
    with pytest.raises(bnn.InputError, match=fault):
        features_of("vit")


@pytest.mark.parametrize("options", [{}, {"num_classes": 5, "global_pool": "max"}, {"in_chans": 1}])
def test_what_timm_exports_gives_timms_features(options, transformers):
    import timm

    model = timm.create_model("test_resnet", **options).eval()
    timm.models._hub.save_for_hf(model, "export", safe_serialization=True)
    settings = json.loads(Path("export/config.json").read_text())["pretrained_cfg"]
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(settings))
    pixels = prepare(PHOTO.convert("L" if "in_chans" in options else "RGB"))[None]
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    assert_close(features_of("export"), expected)


def test_a_missing_package_is_named(cli, monkeypatch):
    write_photos("photos")
    monkeypatch.setitem(sys.modules, "timm", None)
    cli(*TRAIN, "--backbone=maker/vit", fails_with="pip install timm")


def test_photos_are_freed_as_they_are_read(monkeypatch):
    paths, read, alive, most = write_photos("photos"), photos.read_photo, [], 0

    def watched(*arguments):
        nonlocal most
        most = max(most, sum(photo() is not None for photo in alive))
        alive.append(weakref.ref(photo := read(*arguments)))
        return photo

    monkeypatch.setattr(photos, "read_photo", watched)
    features, _ = photos.features_of_files(Extractor(Backbone(name="wavelets")), paths * 4, 255)
    assert 0 < most <= 2
    assert torch.equal(features[: len(paths)], features[-len(paths) :])


def test_a_photo_is_the_same_however_it_is_stored():
    grey = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    rotated = Image.Exif()
    rotated[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save("rotated.png", exif=rotated)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.stack([0 * grey, 255 - grey], -1)).save("clear.png")
    for name in "rotated.png", "deep.png", "clear.png":
        assert (np.asarray(photos.read_photo(Path(name), 255)) == grey[..., None]).all()


@pytest.mark.parametrize("val_fraction", [0.0, 0.15, 0.5])
def test_familiar_features_are_flagged_at_the_stated_rate(val_fraction):
    """There are few rows for their width, so the principal axes fit them far better than others."""
    labels = torch.randint(3, (2, 600))
    features, new = torch.randn(2, 600, 200) * torch.rand(200) + 3 * torch.eye(200)[labels]
    values = {"data": "photos", "val_fraction": val_fraction, "test_fraction": 0.02, "beta": 1}
    config = RunConfig.parse(values | {"epochs": 10, "progress": False, "device": "cpu"})
    targets = read_targets(
        pd.DataFrame({"y": labels[0].numpy().astype(str)}, dtype=object), "point", config
    )
    splits = split_images(
        "photos", Images(features, targets, None, Backbone(name="wavelets")), config
    )
    run = fit_run(RunSpec.of(config.settled(defaults_for(config, splits), {})), splits)
    error = (0.05 * 0.95 * (1 / 300 + 1 / 600)) ** 0.5
    assert run.predict(new).unusual.double().mean() == pytest.approx(0.05, abs=3 * error)
    assert run.predict(torch.randn(100, 200)).unusual.double().mean() > 0.95


def test_a_glyph_is_straightened():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 28)] * 2, indexing="ij")

    def stroke(slant, shift, size):
        return (-((x - slant * y - shift) / 0.2).square() / size**2 - (y / 0.5 / size) ** 2).exp()

    upright, leaning = straightened(torch.stack([stroke(0, 0, 1), stroke(0.5, 0.2, 0.8)])[:, None])
    assert_close(leaning, upright, rtol=0, atol=0.08)
    blank = Extractor(Backbone(name="wavelets")).features([Image.new("RGB", (9, 9))], 1)
    assert not blank.any()


def test_wavelets_stay_the_features_that_saved_runs_were_trained_on():
    digit = load_images("mnist-sample", "test")[0][:1].numpy()
    features = photos.features_of_array(Extractor(Backbone(name="wavelets")), digit, 1)
    released = [-0.0595, 0.0075, -0.0146, 0.0579, -0.0878, -0.0287, -0.0725, -0.0211]
    assert features[0, 12::100].tolist() == pytest.approx(released, abs=1e-3)


def test_a_real_timm_network(transformers, monkeypatch):
    name = "timm/resnet18.a1_in1k"
    if not os.environ.get("BAYESNN_TEST_HUB"):
        pytest.skip(f"downloads {name}; set BAYESNN_TEST_HUB=1 where there is a network")
    import timm

    monkeypatch.delenv("BAYESNN_OFFLINE")
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_close(features_of(name), model(prepare(PHOTO)[None]), rtol=1e-4, atol=1e-4)


def test_a_certificate_says_that_the_backbone_may_have_seen_the_photos(cli, vit):
    write_photos("photos")
    flags = "--data=photos", "--backbone=vit", "--epochs=5", "--num-passes=1"
    assert "may have been trained on these images" in cli("certify", *flags)
