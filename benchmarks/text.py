"""Plain and Bayesian LoRA on TREC's questions, with film reviews as the unfamiliar set.

Each seed trains plain adapters, and Bayesian ones by the tempered ELBO. It scores the held-out
questions with the first half of the reviews, on which the settings were chosen, and then the test
questions with the other half.
"""

import argparse
import time
from pathlib import Path

import measure
import pandas as pd
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.cli.process import keep_freed_memory
from bayesnn.reports.baselines import best_temperature

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT, BATCH_SIZE, NUM_CLASSES, NUM_SAMPLES = 1000, 32, 6, 10
EPOCHS, LR = 3, 2e-3
PLAIN_DROPOUT, WEIGHT_DECAY = 0.3, 1.5
BAYESIAN_DROPOUT, PRIOR_STD, INIT_STD, BETA = 0.1, 0.05, 0.02, 0.02
COLUMNS = {
    "Accuracy": ".2%",
    "NLL": ".4f",
    "ECE": ".3f",
    "AUROC, energy": ".3f",
    "AUROC, entropy": ".3f",
    "Training cost": ".2f",
    "Predicting cost": ".1f",
}


def read(path, tokenizer):
    """Shuffled (tokens, label) rows. Repeats go, so that none is both trained on and held out."""
    table = pd.read_csv(path).drop_duplicates("text").sample(frac=1, random_state=0)
    return list(zip(tokenizer(list(table.text)).input_ids, table.label, strict=True))


def by_length(rows):
    """Batches of rows of like length, which need little padding."""
    rows = sorted(rows, key=lambda row: len(row[0]))
    for start in range(0, len(rows), BATCH_SIZE):
        tokens, labels = zip(*rows[start : start + BATCH_SIZE], strict=True)
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokens)), batch_first=True)
        yield {"input_ids": ids, "attention_mask": (ids != 0).long()}, torch.tensor(labels)


def shuffled(rows):
    """An epoch's batches. Length hints at the class, so only 20 batches are sorted together."""
    groups = torch.randperm(len(rows)).split(20 * BATCH_SIZE)
    batches = [batch for group in groups for batch in by_length(rows[i] for i in group)]
    return [batches[i] for i in torch.randperm(len(batches))]


def with_adapters(name, seed, dropout):
    torch.manual_seed(seed)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(name, num_labels=NUM_CLASSES)
    # The head reads only the first token, so the last feed-forward block can skip the others.
    attention = model.bert.encoder.layer[-1].attention
    attention.register_forward_hook(lambda _, inputs, output: (output[0][:, :1], *output[1:]))
    options = {"r": 8, "lora_alpha": 16, "lora_dropout": dropout}
    targets = ["query", "value", "dense"]
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=targets, **options))


def train(model, rows, seed, weight_decay=0.0, beta=None):
    torch.manual_seed(1000 + seed)
    batches = [batch for _ in range(EPOCHS) for batch in shuffled(rows)]
    likelihood = bnn.CategoricalLikelihood()
    elbo = beta and bnn.ELBOLoss(model, likelihood, len(rows), beta=beta)
    criterion = elbo or likelihood.mean_nll
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, weight_decay=weight_decay)
    steps = len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for inputs, labels in batches:
        optimizer.zero_grad()
        criterion(model(**inputs).logits, labels).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
    return model.eval()


class WithEnergy(bnn.CategoricalLikelihood):
    """Predicts the log-probabilities, and the draws' mean energy: minus the logits' logsumexp."""

    def combine(self, outputs):
        logits = torch.cat(list(outputs))
        return super().combine([logits]).log_probs, -logits.logsumexp(-1).mean(0)


@torch.no_grad()
def predict(model, rows):
    batches = [inputs for inputs, _ in by_length(rows)]
    if not any(bnn.named_posteriors(model)):
        return WithEnergy().combine([torch.cat([model(**x).logits for x in batches])[None]])
    torch.manual_seed(0)  # Every set gets the same draws, or their offsets would enter the AUROC.
    loader = DataLoader(batches, batch_size=None)
    return bnn.predict(model, loader, WithEnergy(), num_samples=NUM_SAMPLES)


def labels_of(rows):
    return torch.cat([labels for _, labels in by_length(rows)])


def score(model, temperature, test, unfamiliar):
    """The scores, the seconds taken to predict `test`, and the temperature, fitted if None."""
    (log_probs, energy), seconds = timed(predict, model, test)
    temperature = temperature or best_temperature(log_probs, labels_of(test))
    other_log_probs, other_energy = predict(model, unfamiliar)
    known, other = (
        bnn.ClassPrediction.from_logits([x[None] / temperature])
        for x in (log_probs, other_log_probs)
    )
    metrics = evaluation.classification_metrics(known.probs, labels_of(test))
    pairs = (energy, other_energy), (known.entropy, other.entropy)
    aurocs = [evaluation.ood_metrics(*pair)["auroc"] for pair in pairs]
    return [metrics["accuracy"], metrics["nll"], metrics["ece"], *aurocs], seconds, temperature


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def methods(name, rows, seed):
    """Each method's model, and all the seconds that went into it."""
    start = with_adapters(name, seed, PLAIN_DROPOUT)
    plain, seconds = timed(train, start, rows, seed, weight_decay=WEIGHT_DECAY)
    yield "Plain LoRA", plain, seconds
    loader = DataLoader(shuffled(rows), batch_size=None)
    laplace, fitting = timed(bnn.fit_posterior, plain, loader)
    yield "Plain LoRA, then its last layer", laplace, seconds + fitting
    prior, adapters = bnn.GaussianPrior(std=PRIOR_STD), ["*lora_A*", "*lora_B*"]
    start = with_adapters(name, seed, BAYESIAN_DROPOUT)
    bayesian = bnn.bayesianize(start, prior=prior, init_std=INIT_STD, include=adapters)
    yield "Bayesian LoRA, tempered", *timed(train, bayesian, rows, seed, beta=BETA)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data-dir",
        type=Path,
        required=True,
        help="holds text/trec_train.csv, text/trec_test.csv and text/film_reviews.csv",
    )
    parser.add_argument("--model", default=MODEL, help="a BERT's name or folder")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    torch.set_flush_denormal(True)
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    questions, test, reviews = (
        read(arguments.data_dir / "text" / f"{name}.csv", tokenizer)
        for name in ("trec_train", "trec_test", "film_reviews")
    )
    val, rows, half = questions[:HELD_OUT], questions[HELD_OUT:], len(reviews) // 2
    sets = {"Validation": (val, reviews[:half]), "Test": (test, reviews[half:])}
    scores = {name: {} for name in sets}
    for seed in range(arguments.seeds):
        seconds = {}
        for row, model, training in methods(arguments.model, rows, seed):
            temperature = None  # The validation set comes first, and sets it.
            for name, (familiar, unfamiliar) in sets.items():
                values, predicting, temperature = score(model, temperature, familiar, unfamiliar)
                seconds[name, row] = torch.tensor([training, predicting])
                values += (seconds[name, row] / seconds[name, "Plain LoRA"]).tolist()
                print(seed, name, row, *map(format, values, COLUMNS.values()), flush=True)
                scores[name].setdefault(row, []).append(values)
    for name in sets:
        print(name)
        measure.print_spreads(scores[name], COLUMNS)


if __name__ == "__main__":
    main()
