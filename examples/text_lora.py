"""Bayesian LoRA against plain LoRA, on a CSV file with `text` and `label` columns."""

import argparse
import tempfile

import pandas as pd
import torch
import transformers
from peft import LoraConfig, get_peft_model

import bayesnn as bnn
from bayesnn.evaluation import classification_metrics
from bayesnn.huggingface import ELBOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
parser.add_argument("--rows", type=int, default=1500, help="at most; a fifth are held out")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--samples", type=int, default=8)
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
table = pd.read_csv(args.csv).drop_duplicates("text").sample(frac=1).head(args.rows)
labels, classes = pd.factorize(table["label"])
tokens = tokenizer(list(table["text"]), truncation=True, max_length=64).input_ids
rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels.tolist(), strict=True)]
held_out, rows = rows[: len(rows) // 5], rows[len(rows) // 5 :]
held_out.sort(key=lambda row: len(row["input_ids"]))  # Similar lengths need less padding.
collate = transformers.DataCollatorWithPadding(tokenizer)


def with_adapters(dropout):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    options = {"target_modules": ["query", "value", "dense"], "lora_dropout": dropout}
    lora = LoraConfig(task_type="SEQ_CLS", lora_alpha=16, **options)
    return get_peft_model(load(args.model, num_labels=len(classes)), lora)


def train(model, trainer_class=transformers.Trainer, weight_decay=0.0, **options):
    settings = {"num_train_epochs": args.epochs, "learning_rate": 2e-3, "warmup_steps": 0.1}
    settings |= {"per_device_train_batch_size": 32, "train_sampling_strategy": "group_by_length"}
    settings |= {"weight_decay": weight_decay, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer_class(model, arguments, collate, rows, **options).train()
    return model.cpu().eval()


plain = train(with_adapters(dropout=0.3), weight_decay=1.5)
# The prior is centred on zero, which is the pretrained model.
prior, adapters = bnn.GaussianPrior(std=0.05), ["*lora_A*", "*lora_B*"]
bayesian = bnn.bayesianize(with_adapters(0.1), prior=prior, init_std=0.02, include=adapters)
bayesian = train(bayesian, ELBOTrainer, beta=0.02)

loader = torch.utils.data.DataLoader(held_out, 32, collate_fn=collate)
with torch.no_grad():
    plain_probs = torch.cat([plain(**batch).logits.softmax(-1) for batch in loader])
bayesian_probs = bnn.predict(bayesian, loader, num_samples=args.samples).probs
for name, probs in ("Plain LoRA", plain_probs), ("Bayesian LoRA, tempered", bayesian_probs):
    scores = classification_metrics(probs, torch.tensor([row["labels"] for row in held_out]))
    print("{:<24} accuracy {accuracy:.1%}, NLL {nll:.3f}, ECE {ece:.3f}".format(name, **scores))
