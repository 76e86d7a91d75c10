import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.convert.standardize import scaled_layers
from bayesnn.convert.trained import trained_matrices
from bayesnn.errors import ConvergenceWarning
from bayesnn.predicting.sample import Preview
from bayesnn.training import recipe
from bayesnn.training.fit_scales import has_skill

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.errors.ConvergenceWarning")


def fit(model, data, likelihood=None, **options):
    return bnn.fit(model, data, likelihood, **{"epochs": 2, "progress": False, "seed": 0} | options)


def mlp(outputs, *after):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, outputs), *after)


def rows(count=200, seed=0):
    """Inputs, a label, and a number with a std of 1,000 of which 100 is noise."""
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x[:, :3], x[:, :3].argmax(1), 5e4 + 1000 * x[:, :1] + 100 * x[:, 3:]


def posteriors(model):
    return [posterior for _, posterior in bnn.named_posteriors(model)]


def says(predictor, words):
    return any(words in note for note in predictor.notes)


def test_it_changes_nothing_of_the_caller_s_and_repeats_with_a_seed():
    (x, _, y), model, likelihood = rows(), mlp(1), bnn.GaussianLikelihood(100.0)
    before = copy.deepcopy([model.state_dict(), likelihood.state_dict(), x, y])
    generator = torch.get_rng_state()
    first, again, other = (fit(model, (x, y), likelihood, seed=seed) for seed in (1, 1, 2))
    assert_close([model.state_dict(), likelihood.state_dict(), x, y], before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not posteriors(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(first(x).mean, again(x).mean)
    assert not torch.equal(first(x).mean, other(x).mean)


def test_it_learns_classes_and_says_that_it_is_tempered(capsys):
    (x, labels, _), (new_x, new_labels, _) = rows(400), rows(seed=1)
    predictor = fit(mlp(3), (x, labels), epochs=20, progress=True)
    prediction = predictor(new_x)
    assert (prediction.probs.argmax(1) == new_labels).float().mean() > 0.9
    assert prediction.epistemic.mean() > 1e-4
    assert predictor(new_x + 20).unusual.all()
    assert says(predictor, "tempered")
    assert "tempered" in capsys.readouterr().err
    assert not says(fit(mlp(3), (x, labels), beta=1), "tempered")


def test_raw_arrays_are_learnt_predicted_and_saved_in_their_own_units(tmp_path):
    def raw(count, seed):
        x, _, y = rows(count, seed)
        return x.double().numpy() * [1e-3, 1, 1e3] + [0, 2000, 1e5], y.double().numpy()[:, 0]

    model, (x, y) = mlp(1), raw(500, seed=1)
    predictor = fit(model, raw(500, seed=0), epochs=30)
    prediction = predictor(x)
    assert 90 < np.sqrt(np.mean((prediction.mean[:, 0].numpy() - y) ** 2)) < 125
    assert 80 < prediction.std.median() < 140
    bnn.save(predictor, tmp_path)
    assert_close(bnn.load(tmp_path, model=model)(x).mean, prediction.mean)


@pytest.mark.parametrize(
    "likelihood",
    [
        bnn.GaussianLikelihood(100.0, learn_noise=False),
        bnn.StudentTLikelihood(scale=100.0, learn_scale=False),
    ],
)
def test_a_given_noise_is_in_the_user_s_units(likelihood):
    x, _, y = rows()
    predictor = fit(mlp(2), (x, torch.cat([y, y / 10], 1)), likelihood)
    noise = predictor.likelihood(torch.zeros(1, 2)).scale[0]
    assert_close(noise * torch.tensor(predictor.target.scale), torch.full((2,), 100.0))


def test_a_loader_s_targets_are_scaled_too():
    x, _, y = rows()
    records, data = [], DataLoader(TensorDataset(x, y), 32, shuffle=True)
    predictor = fit(mlp(1), data, epochs=10, callback=records.append)
    assert records[-1]["val_nll"] < 1  # On the standardised scale.
    assert (predictor(x).mean - y).square().mean().sqrt() < 400


def test_targets_are_scaled_only_as_far_as_the_output_can_follow():
    x, _, y = rows()
    assert fit(mlp(1, nn.Sigmoid()), (x, x[:, :1].sigmoid())).target is None
    assert fit(mlp(1, nn.Softplus()), (x, y)).target.center == [0]
    rescaling = mlp(1)
    rescaling.register_forward_hook(lambda module, inputs, output: 5e4 + 1000 * output)
    assert fit(rescaling, (x, y)).target is None


def test_inputs_that_the_model_scales_itself_are_left_alone():
    x, labels, y = rows()
    predictor = fit(nn.Sequential(nn.BatchNorm1d(3, affine=False), *mlp(1)), (1e4 * x, y))
    assert not scaled_layers(predictor.model)
    assert predictor.target.scale == pytest.approx([1000], rel=0.2)
    assert not scaled_layers(fit(mlp(3), (x, labels)).model)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dense = nn.Embedding(3, 2), nn.Linear(5, 1)

    def forward(self, category, numbers):
        return self.dense(torch.cat([self.embedding(category), numbers], 1))


def test_raw_numbers_beside_an_embedding_are_standardised_and_it_is_not():
    x, labels, y = rows()
    torch.manual_seed(0)
    layer = fit(Mixed(), (labels, 1000 * x, y)).model.dense
    assert_close(layer.input_scale, torch.cat([torch.ones(2), 1000 * x.std(0)]))
    assert_close(layer.input_center, torch.cat([torch.zeros(2), 1000 * x.mean(0)]))


def test_a_fit_that_is_worse_than_the_mean_says_so():
    (x, _, y), model = rows(), mlp(1)
    model.register_forward_hook(lambda module, args, output: output + args[0][:, 1:2])
    with pytest.warns(ConvergenceWarning, match="worse than the targets' mean"):
        fit(model, (1e4 * x, y))


def test_pixels_up_to_255_are_standardised_by_channel():
    torch.manual_seed(0)
    x, labels = 255 * torch.rand(40, 2, 4, 4), torch.arange(40) % 2
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 1))
    layer, seen = fit(model, (x, labels)).model[0], []
    layer.register_forward_pre_hook(lambda layer, args: seen.append(args[0]))
    layer(x)
    assert_close(torch.std_mean(seen[0], (0, 2, 3)), (torch.ones(2), torch.zeros(2)))


def test_a_trained_network_keeps_its_weights_and_its_units():
    x, _, y = rows(400)
    model, y = mlp(1), y / 1000 - 45
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    new_x, _, new_y = rows(80, 1)
    predictor = fit(model, (x, y), val_data=(new_x, new_y / 1000 - 45), epochs=3)
    assert predictor.target is None
    assert says(predictor, "2 of its 2 weight tensors")
    assert torch.equal(posteriors(predictor.model)[0].prior.mean, model[0].weight)
    assert F.mse_loss(predictor(x).mean, y) < 1.2 * F.mse_loss(model(x), y)


def test_bayesian_models_keep_their_posteriors_and_priors():
    x, labels, _ = rows()
    prior = bnn.GaussianPrior(std=0.7)
    parts = [bnn.bayesianize(mlp(3), prior=prior, init_std=0.01, include="2") for _ in range(2)]
    for model in parts[0], bnn.Mixture(parts):
        fitted = posteriors(fit(model, (x, labels)).model)
        assert len(fitted) == len(posteriors(model))
        assert all(posterior.prior.std == 0.7 for posterior in fitted)
        assert not torch.equal(fitted[0].mean, posteriors(model)[0].mean)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.123, "schedule": "constant", "lr_warmup": 0},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.123)},
        {"optimizer": "natural", "lr": 0.123, "schedule": "constant"},
        {"lr": 0.123, "scheduler": lambda o: torch.optim.lr_scheduler.StepLR(o, 99), "patience": 1},
    ],
)
def test_the_trainer_s_options_override_the_defaults(options):
    records = []
    fit(mlp(3), rows()[:2], beta=0.5, callback=records.append, **options)
    assert [record["lr"] for record in records] == pytest.approx([0.123] * 2)
    assert records[-1]["beta"] == 0.5


def test_a_fit_that_has_not_converged_says_so():
    with pytest.warns(ConvergenceWarning, match="raise lr"):
        predictor = fit(mlp(3), rows()[:2], epochs=6, lr=1e-6)
    assert says(predictor, "not converged")


@pytest.mark.parametrize(
    ("likelihood", "options", "message"),
    [
        (None, {"epoch": 3}, "did you mean 'epochs'"),
        (None, {"epochs": 0}, "epochs"),
        (bnn.GaussianLikelihood(torch.ones(200, 1)), {}, "each training example"),
    ],
)
def test_mistakes_are_named(likelihood, options, message):
    x, _, y = rows()
    with pytest.raises(bnn.InputError, match=message):
        fit(mlp(1), (x, y), likelihood, **options)


def test_a_gap_in_the_inputs_is_named_unless_the_model_fills_it():
    (x, labels, _), model = rows(), mlp(3)
    x[7, 2] = torch.nan
    with pytest.raises(bnn.InputError, match=r"NaN.* column 2"):
        fit(model, (x, labels))
    model.register_forward_pre_hook(lambda module, args: args[0].nan_to_num())
    assert fit(model, (x, labels))(x).probs.isfinite().all()


@pytest.mark.slow
def test_a_network_that_overfits_is_trained_again_with_a_higher_beta():
    torch.manual_seed(0)
    x = torch.randn(3000, 60)
    labels = torch.bernoulli(x[:, 0].sigmoid()).long()
    model = nn.Sequential(nn.Linear(60, 16), nn.ReLU(), nn.Linear(16, 2))
    data, val, new = zip(x.split([600, 1000, 1400]), labels.split([600, 1000, 1400]), strict=True)
    predictor = fit(model, data, val_data=val, epochs=50)
    assert says(predictor, "chose the second fit")
    best = F.binary_cross_entropy_with_logits(new[0][:, 0], new[1].float())
    assert -predictor(new[0]).log_prob(new[1]).mean() < best + 0.07  # A guess is 0.095 behind.
    with_beta = fit(model, data, val_data=val, epochs=50, beta=1e-4)
    assert not says(with_beta, "trained again")
    assert says(with_beta, "It kept epoch")


@pytest.mark.slow
def test_with_no_options_it_converges_and_its_intervals_cover():
    (x, _, y), (new_x, _, new_y) = rows(1000), rows(2000, seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        predictor = bnn.fit(mlp(1), (x, y), progress=False, seed=0)
    lower, upper = predictor(new_x).interval(0.9)
    # The noise is fitted on 200 rows, so the coverage has a standard error of about 0.02.
    assert abs(((lower < new_y) & (new_y < upper)).float().mean() - 0.9) < 0.07
    assert (predictor(new_x).mean - new_y).square().mean().sqrt() < 110


@pytest.mark.parametrize("seed", range(8))
def test_a_fresh_network_has_no_skill_on_raw_inputs_or_on_targets_with_a_heavy_tail(seed):
    x, labels, _ = rows(2000, seed)
    model = mlp(3)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight, generator=torch.Generator().manual_seed(seed))
    assert not has_skill(model, bnn.CategoricalLikelihood(), Preview.of(model, (1e3 * x, labels)))
    model, claims = mlp(1), 1000 * (2 * x[:, :1]).exp()
    assert not has_skill(model, bnn.GaussianLikelihood(), Preview.of(model, (x, claims)))


@pytest.mark.slow
@pytest.mark.parametrize("last_epoch", [15, 25])
def test_a_resumed_fit_remembers_that_it_overfitted(tmp_path, last_epoch):
    x, labels, _ = rows(120)
    labels = torch.where(torch.arange(120) % 2 == 0, labels, labels.roll(1))
    model = nn.Sequential(*mlp(64), nn.ReLU(), nn.Linear(64, 3))
    options, epochs = {"epochs": 20, "batch_size": 16, "lr": 0.03}, []

    def interrupt(record):
        epochs.append(record)
        if len(epochs) == last_epoch:
            raise KeyboardInterrupt

    whole = fit(model, (x, labels), **options)
    assert says(whole, "It overfitted")
    with pytest.raises(KeyboardInterrupt):
        fit(model, (x, labels), out=tmp_path, callback=interrupt, **options)
    resumed = fit(model, (x, labels), out=tmp_path, resume=True, **options)
    assert resumed.notes == whole.notes
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_a_last_batch_of_one_row_does_not_stop_a_batch_norm():
    x, _, y = rows(129)
    model = nn.Sequential(*mlp(4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    loader = DataLoader(TensorDataset(100 * x, y), 64, shuffle=True)
    for data in (100 * x, y), loader:
        assert scaled_layers(fit(model, data).model) == {"0": 3}


def frames(count=200, seed=0):
    x, _, y = rows(count, seed)
    return pd.DataFrame(x.numpy(), columns=["a", "b", 3]), pd.DataFrame(
        {"y": y[:, 0], "z": x[:, 1]}
    )


def test_a_data_frame_is_read_by_its_columns_names(tmp_path):
    train, (x, y) = frames(), frames(50, 1)
    predictor = fit(mlp(2), train, val_data=(x, y))
    expected, shuffled = predictor(x.to_numpy()).summary(), x[[3, "a", "b"]].assign(name="text")
    bnn.save(predictor, tmp_path)
    for each in (
        predictor,
        bnn.load(tmp_path, model=mlp(2)),
        bnn.Predictor(predictor),
        fit(mlp(2), train, val_data=(shuffled, y[["z", "y"]])),
    ):
        assert_close(each(shuffled).summary(), expected)
        assert_close(bnn.predict(each, shuffled).summary(), expected)
    with pytest.raises(bnn.InputError, match="lacks the column 'b'"):
        predictor(x.rename(columns={"b": "B"}))
    with pytest.raises(bnn.InputError, match="several columns are named 'a'"):
        predictor(pd.concat([x, x[["a"]]], axis=1))


def test_calibrate_reads_data_frames_in_the_order_of_training():
    train, (x, y) = frames(), frames(50, 1)
    shuffled, predictor = x[[3, "a", "b"]], fit(mlp(2), train)
    for model in mlp(2), predictor:
        expected, actual = (bnn.calibrate(model, (v, y), train_data=train) for v in (x, shuffled))
        assert_close(actual(shuffled).summary(), expected(x.to_numpy()).summary())
    pairs = (x, y), (shuffled, y[["z", "y"]])
    assert_close(*(bnn.calibrate(predictor, pair)(x).std for pair in pairs))


def test_a_frame_is_matched_only_to_the_one_in_its_place():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, u, w):
            return self.left(u) + self.right(w)

    x, y = frames()
    u, w = x[["a", "b"]], x[["b", "a"]]
    predictor = fit(Two(), (u, w, y))
    expected = predictor(u.to_numpy(), w.to_numpy()).mean
    for actual in predictor(x, x), predictor(w=u, u=w), predictor.predict({"u": x, "w": x}):
        assert_close(actual.mean, expected)
    fit(mlp(2), (x.to_numpy(), y), val_data=(x, y))(x)
    fit(mlp(2), (x, y.to_numpy()), val_data=(x, y))


def test_chunks_and_arrow_tables_are_read_by_name_too():
    arrow = pytest.importorskip("pyarrow")
    x, y = frames()
    x = x.rename(columns=str)
    predictor, shuffled = fit(mlp(2), (arrow.table(x), y)), x[["3", "a", "b"]]
    expected = predictor(x.to_numpy()).mean
    assert_close(predictor(arrow.table(shuffled)).mean, expected)
    chunks = [shuffled[:50], shuffled[50:]]
    for batches in iter(chunks), DataLoader(chunks, batch_size=None):
        assert_close(predictor.predict(batches).mean, expected)
    assert_close(predictor.outputs(shuffled), predictor.outputs(x.to_numpy()))
    assert predictor.input_form.columns == {"input": ["a", "b", "3"]}


def test_frozen_word_vectors_do_not_make_a_fresh_network_pretrained():
    model, vectors = mlp(2), torch.randn(2000, 4) @ torch.randn(4, 50)
    model.vectors = nn.Parameter(vectors, requires_grad=False)
    assert trained_matrices(model) == {model.vectors}
    assert not recipe.is_pretrained(model, trained_matrices(model))
