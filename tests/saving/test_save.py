"""`save` and `load`, for each kind of Bayesian model and for predictors."""

import copy
import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.targets import TargetTransform

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
X = torch.linspace(-2, 2, 120).sin().mul(7).sin().view(30, 4)
LABELS = X[:, :3].argmax(1)


def plain():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).eval()


def mean_field(**options):
    return bnn.bayesianize(plain(), init_std=0.1, **options)


MODELS = {
    "mean-field": mean_field,
    "one layer": lambda: mean_field(include=["3"], estimator="local", prior=bnn.LearnedPrior()),
    "scale mixture": lambda: mean_field(prior=bnn.ScaleMixturePrior(0.3, 2, 0.1)),
    "centered": lambda: mean_field(prior=bnn.CenteredPrior(0.3)),
    "pruned": lambda: bnn.prune(mean_field(), 0.5),
    "last layer": lambda: bnn.fit_posterior(plain(), (X, LABELS)),
    "linearised": lambda: bnn.fit_posterior(plain(), (X, LABELS), include="*"),
    "mixture": lambda: bnn.Mixture([mean_field(), mean_field()]),
}


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_predictor_come_back_from_the_plain_model(name):
    model = MODELS[name]()
    predictor = bnn.Predictor(model, num_samples=4)
    bnn.save(model, "model")
    bnn.save(predictor, "predictor")
    assert sorted(path.name for path in Path("model").iterdir()) == [
        "model.json",
        "weights.safetensors",
    ]
    given, state = plain(), torch.get_rng_state()
    again, served = bnn.load("model", model=given), bnn.load("predictor", model=given)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(bnn.named_posteriors(given))
    assert_close(seeded(bnn.predict, again, X), seeded(bnn.predict, model, X))
    assert_close(seeded(bnn.kl_divergence, again), seeded(bnn.kl_divergence, model))
    assert [p.requires_grad for p in again.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert isinstance(served, bnn.Predictor)
    assert_close(served(X), predictor(X), rtol=0, atol=0)


def test_a_predictor_keeps_its_likelihood_calibration_and_units_in_every_form():
    predictor = bnn.Predictor(mean_field(), bnn.StudentTLikelihood(df=5, scale=0.4), num_samples=3)
    predictor.target = TargetTransform([1e9, 0, -3], [0.1, 1, 7])
    predictor.calibration = Calibration(noise_scale=[1, 2, 3], noise_floor=[0, 0, 1])
    bnn.save(predictor, "saved")
    rebuilt = bnn.Predictor(mean_field(), bnn.StudentTLikelihood(), num_samples=3)
    rebuilt.load_state_dict(predictor.state_dict())
    pickled = pickle.loads(pickle.dumps(predictor)).float()
    for again in bnn.load("saved", model=plain()), rebuilt, pickled:
        assert_close(again(X), predictor(X), rtol=0, atol=0)
    assert (predictor(X).mean[:, 0] - 1e9).abs().max() < 1


def test_a_models_likelihood_is_stored_with_it_and_a_missing_one_is_never_guessed():
    trainer = bnn.Trainer(mean_field(), bnn.GaussianLikelihood(), epochs=1, progress=False)
    trainer.fit((X, X[:, :3]))
    bnn.save(trainer.model, "both")
    again = bnn.load("both", model=plain())
    expected = seeded(bnn.predict, trainer.model, X, trainer.likelihood)
    assert_close(seeded(bnn.predict, again, X), expected)
    bnn.save(again, "again")
    assert_close(seeded(bnn.predict, bnn.load("again", model=plain()), X), expected)
    twin = copy.deepcopy(trainer.model)
    bnn.save(twin, "given", likelihood=trainer.likelihood)
    assert_close(seeded(bnn.predict, bnn.load("given", model=plain()), X), expected)
    with pytest.warns(UserWarning, match="pass likelihood="):
        bnn.save(twin, "alone")
    with pytest.raises(bnn.InputError, match="trained with a GaussianLikelihood"):
        bnn.predict(bnn.load("alone", model=plain()), X)


def test_the_likelihood_of_the_users_own_loop_is_stored_and_not_one_that_only_scored():
    model, likelihood = mean_field(), bnn.GaussianLikelihood(0.3)
    bnn.ELBOLoss(model, likelihood, len(X))(model(X), X[:, :3]).backward()
    with torch.no_grad():
        bnn.ELBOLoss(model, bnn.GaussianLikelihood(9.0), len(X))(model(X), X[:, :3])
    bnn.save(model, "saved")
    assert bnn.load("saved", model=plain()).likelihood.noise_std.item() == pytest.approx(0.3)


def test_a_save_that_is_killed_between_its_two_files_opens(monkeypatch):
    bnn.save(mean_field(), "saved")
    monkeypatch.setattr("bayesnn.saving.folder.write_json", lambda *_: None)
    bnn.save(model := MODELS["mixture"](), "saved")
    assert_close(bnn.load("saved", model=plain()).state_dict(), model.state_dict())


def test_code_of_the_users_own_must_be_given_again():
    def waiting(output):
        return torch.distributions.Exponential(output.exp())

    model = mean_field(prior=torch.distributions.Laplace(0.0, 0.5))
    predictor = bnn.Predictor(model, waiting, num_samples=2)
    bnn.save(predictor, "saved")
    with pytest.raises(bnn.InputError, match="pass the plain model"):
        bnn.load("saved")
    with pytest.raises(bnn.InputError, match="give the Bayesian model"):
        bnn.load("saved", model=plain(), likelihood=waiting)
    with pytest.raises(bnn.InputError, match="pass it as likelihood="):
        bnn.load("saved", model=model)
    assert_close(bnn.load("saved", model=model, likelihood=waiting)(X).mean, predictor(X).mean)


@pytest.mark.parametrize("name", ["mean-field", "last layer"])
def test_another_model_is_refused(name):
    bnn.save(MODELS[name](), "saved")
    for other in nn.Sequential(nn.Linear(4, 3)), nn.Sequential(*plain()[:3], nn.Linear(5, 2)):
        with pytest.raises(bnn.InputError, match=r"the one that was trained|a different model"):
            bnn.load("saved", model=other)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
@pytest.mark.parametrize("change", ["truncated", "of another save", "missing"])
def test_damage_is_refused_and_saving_again_mends_it(name, change):
    bnn.save(mean_field(), "saved")
    bnn.save(MODELS["one layer"](), "other")
    path = Path("saved", name)
    content = path.read_bytes()[:-9] if change == "truncated" else Path("other", name).read_bytes()
    path.unlink() if change == "missing" else path.write_bytes(content)
    with pytest.raises(bnn.InputError, match="saved"):
        bnn.load("saved", model=plain())
    bnn.save(model := mean_field(), "saved")
    assert_close(bnn.load("saved", model=plain()).state_dict(), model.state_dict())


def test_save_replaces_its_own_files_and_no_others(trained):
    Path("saved").mkdir()
    Path("saved/notes.txt").write_text("mine")
    for model in mean_field(), MODELS["mixture"]():
        bnn.save(model, "saved")
    assert isinstance(bnn.load("saved", model=plain()), bnn.Mixture)
    assert Path("saved/notes.txt").read_text() == "mine"
    Path("model.json").write_text(json.dumps({"mine": 1}))
    for folder in ".", trained("--beta=1"):
        with pytest.raises(bnn.InputError, match="never replaced"):
            bnn.save(model, folder)
    for thing, folder, message in (
        (model, "model.json", "is a file"),
        (plain(), "new", "bayesianize"),
        (model.state_dict(), "new", "takes a Bayesian model or a Predictor"),
        (bnn.Predictor(model, bnn.GaussianLikelihood()), "new", "never trained or set"),
    ):
        with pytest.raises(bnn.InputError, match=message):
            bnn.save(thing, folder)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--beta=1",
        "--model=table",
        "--method=ensemble --members=2",
        "--method=dropout",
        "--method=laplace --components=2 --likelihood=student-t",
    ],
)
def test_a_loaded_run_predicts_what_the_command_does(flags, trained, cli):
    folder = trained(*flags.split())
    cli("predict", folder, "t.csv", "--out=out.csv")
    expected = torch.tensor(pd.read_csv("out.csv")[["prediction", "std"]].to_numpy())
    x, predictor = bnn.open_run(folder).schema.encode(pd.read_csv("t.csv")), bnn.load(folder)
    torch.manual_seed(0)
    predictions = [bnn.predict(predictor, x), predictor(x), predictor(pd.read_csv("t.csv"))]
    if flags != "--method=dropout":
        bnn.save(predictor, "saved")
        predictions.append(bnn.load("saved", model=predictor)(x))
    if "--method" not in flags:
        for batches in DataLoader(TensorDataset(x), 7), iter(x.split(7)):
            with bnn.posterior_mean(predictor):
                assert_close(
                    bnn.predict(predictor, batches).mean, predictor(x).mean, rtol=1e-5, atol=0
                )
    for prediction in predictions:
        assert_close(torch.cat([prediction.mean, prediction.std], 1), expected, rtol=1e-5, atol=0)


def test_a_runs_bare_network_and_its_predictor_are_never_taken_for_each_other(trained):
    predictor, x = bnn.load(trained("--beta=1")), torch.zeros(9, 3)
    with pytest.raises(bnn.InputError, match="needs a likelihood"):
        bnn.predict(predictor.model, x)
    with pytest.raises(bnn.InputError, match="has its own likelihood"):
        bnn.predict(predictor, x, bnn.GaussianLikelihood(1.0))
    with pytest.raises(bnn.InputError, match=r"predictor\.model"):
        bnn.estimate_evidence(predictor, bnn.GaussianLikelihood(1.0), (x, x[:, :1]))


def test_a_runs_plain_layers_stay_trainable_so_no_certificate_overlooks_them(trained):
    model = bnn.load(trained("--beta=1", "--exclude=dense1", digits=True)).model
    assert all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(bnn.InputError, match="trainable and deterministic"):
        bnn.certify(model, (torch.rand(20, 1, 28, 28), torch.arange(20) % 2))


def test_a_table_runs_predictor_encodes_a_frame_and_never_takes_raw_rows_as_encoded(trained):
    run, frame = bnn.open_run(trained("--beta=1")), pd.read_csv("t.csv")
    x, held = run.schema.encode(frame), bnn.Predictor(run.predictor, num_samples=2)
    assert_close(seeded(run.predict, frame), seeded(run.predict, x))
    for predictor in held, pickle.loads(pickle.dumps(run.predictor)):
        assert_close(predictor(frame), predictor(x))
        assert_close(seeded(bnn.predict, predictor, frame), seeded(bnn.predict, predictor, x))
        for rows in x.numpy(), x.tolist():
            with pytest.raises(bnn.InputError, match="may be raw; give a data frame"):
                predictor(rows)
    with pytest.raises(bnn.InputError, match="lacks the columns"):
        held(frame[["price"]])
    assert_close(held(pytest.importorskip("polars").read_csv("t.csv")), held(x))
    bnn.save(held, "saved")
    with pytest.raises(bnn.InputError, match="may be raw; give the tensor"):
        bnn.load("saved", model=run.model)(frame)


def test_a_run_of_images_refuses_levels_of_grey(trained):
    predictor = bnn.load(trained("--beta=1", "--exclude=dense1", digits=True))
    levels = torch.randint(256, (2, 1, 28, 28), dtype=torch.uint8)
    for images in levels, levels.float(), levels.numpy():
        with pytest.raises(bnn.InputError, match="from 0 to 1"):
            predictor(images)
    assert_close(predictor((levels / 255).numpy()), predictor(levels / 255))


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, pytest.param(torch.compile, marks=pytest.mark.slow)]
)
def test_a_wrapped_model_opens_from_the_plain_one(wrap):
    bnn.save(wrap(model := mean_field()), "saved")
    assert_close(bnn.load("saved", model=plain()).state_dict(), model.cpu().state_dict())


def test_a_folder_never_gives_the_older_of_two_models():
    bnn.save(model := mean_field(), "saved")
    bnn.Trainer(model, out="saved", epochs=1, progress=False).fit((X, LABELS))
    with pytest.raises(bnn.InputError, match="holds two models"):
        bnn.load("saved", model=plain())
    with pytest.raises(bnn.InputError, match="name another folder"):
        bnn.save(model, "saved")
