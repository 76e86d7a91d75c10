"""Ordinary mistakes in the data: `fit` gives the right result, or names the cause."""

import json

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import bayesnn as bnn
from bayesnn.convert.standardize import scaled_layers
from bayesnn.errors import ConvergenceWarning
from bayesnn.outliers import are_outliers
from tests.training.test_fit import fit, frames, mlp, rows

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.errors.ConvergenceWarning")


@pytest.mark.parametrize("seed", range(5))
def test_a_code_is_an_outlier_but_a_heavy_tail_or_a_rare_flag_is_not(seed):
    torch.manual_seed(seed)
    normal = torch.randn(1000, 3)
    values = torch.stack([normal[:, 0], (1.5 * normal[:, 1]).exp(), 1.0 * (normal[:, 2] > 2.7)], 1)
    values[7, 0] = -999
    assert are_outliers(values).nonzero().tolist() == [[7, 0]]
    assert not are_outliers(values[:1]).any()


def test_one_outlier_does_not_erase_its_column():
    (x, _, y), (new, _, truth) = rows(600), rows(500, 1)
    x[:2, 0] = 999999
    prediction = fit(mlp(1), (x, y), epochs=40)(new)
    assert (prediction.mean - truth).std() < 200  # The noise is 100, and the column's effect 1,000.


def test_an_outlying_target_needs_a_likelihood():
    x, _, y = rows()
    wild = y.index_fill(0, torch.tensor(3), 9e6)
    for data, val_data in ((x, wild), None), ((x, y), (x, wild)):
        with pytest.raises(bnn.InputError, match=r"a target is 9e\+06.*StudentTLikelihood"):
            fit(mlp(1), data, val_data=val_data)
    fit(mlp(1), (x, wild), bnn.StudentTLikelihood())


def test_rows_that_a_model_may_have_learnt_do_not_calibrate_it():
    x, labels, _ = rows()
    model, data = mlp(3), (x, labels)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    with pytest.raises(bnn.InputError, match="pass val_data= with rows that it has not seen"):
        fit(model, data)
    with pytest.raises(bnn.InputError, match="val_data is the training data"):
        bnn.calibrate(model, data, train_data=data)


def test_validation_rows_in_other_units_are_noticed():
    model, (x, _, y) = mlp(1), rows()
    with pytest.warns(ConvergenceWarning, match="in the units that it was trained on"):
        bnn.calibrate(model, (x, y))


def test_a_balancing_sampler_leaves_a_rare_class_at_its_rate():
    torch.manual_seed(0)
    x, labels = torch.randn(2000, 3), (torch.rand(2000) < 0.05).long()
    sampler = WeightedRandomSampler(1 / labels.bincount().float()[labels], 2000)
    predictor = fit(mlp(2), DataLoader(TensorDataset(x, labels), 64, sampler=sampler), epochs=5)
    assert predictor(x).probs[:, 1].mean().item() == pytest.approx(0.05, abs=0.02)


def test_raw_inputs_are_standardised_in_batches_of_one():
    x, _, y = rows(40)
    predictor = fit(mlp(1), DataLoader(TensorDataset(100 * x, y)), epochs=1)
    assert scaled_layers(predictor.model) == {"0": 3}


def test_images_of_bytes_are_told_to_become_floats():
    model = nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten())
    with pytest.raises(bnn.InputError, match=r"uint8.*convert them"):
        fit(model, (torch.ones(40, 1, 4, 4, dtype=torch.uint8), torch.arange(40) % 2))


@pytest.mark.slow
def test_an_exported_file_names_its_columns(tmp_path):
    x, y = frames()
    predictor = fit(mlp(2), (100 * x, y))
    bnn.export_onnx(predictor, tmp_path / "m.onnx", x[[3, "a", "b"]][:4])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    notes = json.loads(session.get_modelmeta().custom_metadata_map["bayesnn"])
    assert (notes["columns"], notes["targets"]) == ({"input": ["a", "b", "3"]}, ["y", "z"])
