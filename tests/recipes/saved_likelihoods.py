"""The objects in format_1_likelihoods/: Student's t and counts, and folders that `load` opens.

That folder is this module's output in the release that added them:
`python -m tests.recipes.saved_likelihoods`. Never regenerate it.
"""

import os
import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import bayesnn as bnn
from bayesnn.cli import main
from tests.recipes.saved_objects import LABELS, X, predictions, run_outputs

FOLDER = Path(__file__).with_name("format_1_likelihoods").resolve()
COUNTS = (X[:, :1] + 1).mul(3).round()
LIKELIHOODS = {
    "student-t": lambda: bnn.StudentTLikelihood(learn_df=True),
    "poisson": bnn.PoissonLikelihood,
    "negative-binomial": bnn.NegativeBinomialLikelihood,
}
PRETRAINED = "whole", "adapter"


def plain():
    return nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))


def trainer(name, epochs, out):
    return bnn.Trainer(
        bnn.bayesianize(plain(), prior=bnn.LearnedPrior(), init_std=0.1),
        LIKELIHOODS[name](),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3),
        **{"accumulate": 2, "batch_size": 6, "epochs": epochs, "out": out, "device": "cpu"},
    )


def seeded_prediction(model, inputs):
    torch.manual_seed(1)
    return list(bnn.predict(model, inputs, num_samples=2))


def _save_pretrained():
    import peft
    import transformers

    sizes = {"vocab_size": 3, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, max_position_embeddings=3)
    config.initializer_range = 0.5
    base = transformers.BertForSequenceClassification(config)
    base.save_pretrained(FOLDER / "base")
    whole = bnn.bayesianize(base, init_std=0.1, include="classifier")
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=1, init_lora_weights=False)
    adapter = bnn.bayesianize(peft.get_peft_model(base, lora), init_std=0.1)
    for name, model in zip(PRETRAINED, (whole, adapter), strict=True):
        model.save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink(missing_ok=True)
        yield name, seeded_prediction(model, LABELS.view(8, 3))


def _save_all():
    FOLDER.mkdir()
    torch.manual_seed(0)
    expected = dict(_save_pretrained())
    os.chdir(tempfile.mkdtemp())
    pd.DataFrame(X.numpy(), columns=list("abcy")).assign(y=COUNTS).to_csv("t.csv", index=False)
    flags = "--data=t.csv --target=y --model=table --components=2 --hidden=2 --epochs=2 --beta=1"
    for name in LIKELIHOODS:
        fitted = trainer(name, 2, FOLDER / f"{name}_trainer")
        fitted.fit((X, COUNTS))
        predictor = bnn.Predictor(fitted.model, fitted.likelihood, num_samples=2)
        torch.save(predictor, FOLDER / f"{name}.pt")
        main(["train", *flags.split(), f"--likelihood={name}", f"--out={FOLDER / name}"])
        expected[name] = {
            "pickle": predictions(predictor),
            "trainer": seeded_prediction(bnn.load(FOLDER / f"{name}_trainer", model=plain()), X),
            "run": run_outputs(bnn.open_run(FOLDER / name)),
        }
    torch.save(expected, FOLDER / "expected.pt")


if __name__ == "__main__":
    _save_all()
