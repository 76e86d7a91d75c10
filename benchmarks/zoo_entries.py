"""The zoo's entries: ordinary networks, each with its data and its length of training."""

import collections
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from bayesnn.data.mnist import load_images
from bayesnn.pipeline.networks import CNN

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "resnet18.a1_in1k"
NUM_WORDS, NUM_TOKENS = 3000, 16  # Word 0 pads, and word 1 stands for all rare ones.


class Splits(NamedTuple):
    train: tuple
    val: tuple
    test: tuple


class Entry(NamedTuple):
    """The last three are the plain baseline's AdamW settings, chosen on validation rows."""

    data: Callable[[Path, int], Splits]  # Of the data's folder and the seed.
    network: Callable[[], nn.Module]
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    beta2: float = 0.999

    def build(self, seed):
        torch.manual_seed(seed)
        return self.network()


def cut(x, y, sizes, seed):
    """Disjoint random parts of these sizes."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    return [(x[rows], y[rows]) for rows in order[: sum(sizes)].split(sizes)]


def table(path, folder, seed, *, has_classes=False):
    """Standardised inputs, and targets in their own units. All seeds share the test rows."""
    frame = pd.read_csv(folder / path)
    x, y = torch.tensor(pd.get_dummies(frame.iloc[:, :-1]).to_numpy(np.float32)), frame.iloc[:, -1]
    y = pd.factorize(y, sort=True)[0] if has_classes else y.to_numpy(np.float32)[:, None]
    held_out = len(x) // 5
    rest, test = cut(x, torch.tensor(y), [len(x) - held_out, held_out], seed=0)
    x, y = (part.roll(seed * held_out, 0) for part in rest)
    parts = (x[:-held_out], y[:-held_out]), (x[-held_out:], y[-held_out:]), test
    std, mean = torch.std_mean(parts[0][0], 0)
    return Splits(*(((x - mean) / std, y) for x, y in parts))


def fashion(num_train, num_val, folder, seed):
    """Every seed has the same rows."""
    train, test = (load_images("fashion-mnist", part, str(folder)) for part in ("train", "test"))
    val, train = cut(*train, [num_val, num_train], seed=0)
    return Splits(train, val, test)


def photos(folder, seed):
    arrays = np.load(folder / "photos" / "cifar10_4000.npz")
    x = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255
    x = F.interpolate((x - 0.45) / 0.225, size=64, mode="bilinear")
    labels = torch.from_numpy(np.unique(arrays["y"], return_inverse=True)[1])
    return Splits(*cut(x, labels, [640, 500, 1000], seed=0))


def questions(folder):
    """TREC's training questions, shuffled and without repeats, and its test questions."""
    train, test = (pd.read_csv(folder / "text" / f"trec_{part}.csv") for part in ("train", "test"))
    return train.drop_duplicates("text").sample(frac=1, random_state=0), test


def trec_vocabulary(folder):
    texts = questions(folder)[0].text[1000:]
    counts = collections.Counter(word for text in texts for word in text.lower().split())
    return {word: index for index, (word, _) in enumerate(counts.most_common(NUM_WORDS - 2), 2)}


def as_words(texts, vocabulary):
    rows = [[vocabulary.get(word, 1) for word in text.lower().split()] for text in texts]
    return torch.tensor([(row + [0] * NUM_TOKENS)[:NUM_TOKENS] for row in rows])


def trec(folder, seed):
    (train, test), vocabulary = questions(folder), trec_vocabulary(folder)
    parts = train[1000:], train[:1000], test
    return Splits(*((as_words(p.text, vocabulary), torch.tensor(p.label.values)) for p in parts))


def trec_for_minilm(folder, seed):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": "max_length", "truncation": True, "max_length": NUM_TOKENS}
    train, test = questions(folder)
    parts = train[1000:1480], train[:400], test
    tokens = (torch.tensor(tokenizer(list(p.text), **options).input_ids) for p in parts)
    return Splits(*((x, torch.tensor(p.label.values)) for x, p in zip(tokens, parts, strict=True)))


def mlp(*widths):
    layers = [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def default_cnn():
    """The network of `bayesnn train`."""
    return CNN([16, 32, 32], [5, 3, 3], [2, 1, 2], "none", [128]).build([1, 28, 28], 10, dict)


def normed_conv(fan_in, fan_out, size, stride=1):
    convolution = nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(fan_out))


class Block(nn.Module):
    def __init__(self, fan_in, fan_out, stride):
        super().__init__()
        self.first = normed_conv(fan_in, fan_out, 3, stride)
        self.second = normed_conv(fan_out, fan_out, 3)
        self.skip = nn.Identity() if stride == 1 else normed_conv(fan_in, fan_out, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


def residual_cnn():
    stem = normed_conv(1, 16, 3, 2), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, Block(16, 32, 2), Block(32, 32, 1), *head)


def mean_over_words(states, words):
    mask = (words != 0).unsqueeze(-1)
    return (states * mask).sum(1) / mask.sum(1)


class Transformer(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.words, self.places = nn.Embedding(NUM_WORDS, width), nn.Embedding(NUM_TOKENS, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, 6)

    def forward(self, words):
        states = self.words(words) + self.places.weight
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=words == 0)
        return self.head(mean_over_words(states, words))


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(NUM_WORDS, 48, padding_idx=0)
        self.lstm, self.head = nn.LSTM(48, 64, batch_first=True), nn.Linear(64, 6)

    def forward(self, words):
        return self.head(mean_over_words(self.lstm(self.words(words))[0], words))


def pretrained_resnet():
    import timm

    return timm.create_model(RESNET, pretrained=True, num_classes=10)


class MiniLM(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        self.encoder.embeddings.requires_grad_(False)  # Half of its weights, and mostly unused.
        self.head = nn.Linear(self.encoder.config.hidden_size, 6)

    def forward(self, tokens):
        states = self.encoder(tokens, attention_mask=tokens != 0).last_hidden_state
        return self.head(mean_over_words(states, tokens))


_of = functools.partial
_small_fashion, _fashion_mlp = _of(fashion, 7200, 3000), _of(mlp, 784, 128, 128, 10)
_satellite = _of(table, "tables/more/satellite.csv.gz", has_classes=True)
_insurance = _of(table, "tables/more/insurance.csv.gz")
_phoneme = _of(table, "tables/more/phoneme.csv.gz", has_classes=True)
ENTRIES = {
    "concrete": Entry(_of(table, "uci/concrete.csv"), _of(mlp, 8, 64, 64, 1), 200, 64, 3e-2, 0.01),
    "kin8nm": Entry(_of(table, "uci/kin8nm.csv"), _of(mlp, 8, 64, 64, 1), 40, 64, 1e-2, 0.1),
    "insurance": Entry(_insurance, _of(mlp, 11, 64, 64, 1), 200, 64, 3e-2, 1.0),
    "mlp-short": Entry(_small_fashion, _fashion_mlp, 3, 64, 1e-2, 0.03, 0.95),
    "mlp": Entry(_small_fashion, _fashion_mlp, 25, 64, 3e-3, 0.3, 0.95),
    "mlp-long": Entry(_small_fashion, _fashion_mlp, 100, 64, 3e-3, 1.0, 0.95),
    "wide": Entry(_satellite, _of(mlp, 36, 2048, 512, 6), 12, 128, 1e-2, 0.1),
    "residual": Entry(_small_fashion, residual_cnn, 10, 64, 1e-2, 0.3),
    "cnn": Entry(_of(fashion, 55_000, 5000), default_cnn, 6, 128, 1e-2, 0.03, 0.95),
    "transformer": Entry(trec, Transformer, 12, 64, 1e-2, 0.3),
    "lstm": Entry(trec, LSTM, 12, 64, 3e-2, 0.3),
    "resnet18": Entry(photos, pretrained_resnet, 3, 32, 3e-3, 0.03),
    # These took no part in the choice of `fit`'s defaults.
    "power": Entry(_of(table, "uci/power.csv"), _of(mlp, 4, 128, 128, 1), 35, 64, 1e-2, 0.03),
    "phoneme": Entry(_phoneme, _of(mlp, 5, 128, 128, 128, 2), 60, 64, 1e-2, 0.3),
    "minilm": Entry(trec_for_minilm, MiniLM, 3, 32, 3e-4, 0.0),
}
HELD_BACK = "power", "phoneme", "minilm"
