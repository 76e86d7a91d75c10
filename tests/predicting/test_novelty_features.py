"""Which layers the novelty score reads, and that padding and layout do not change what it sees."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.predicting.novelty import Novelty
from bayesnn.predicting.novelty.features import find_taps, reading
from bayesnn.predicting.predictor import Ensemble
from bayesnn.sampling.calls import call_model, take

# The encoder warns that its nested tensors are a prototype.
pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
WIDTH, LENGTH = 8, 6


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    """Its `forward` is a function of itself and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.head = function, nn.Linear(WIDTH, 3)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.head(self.function(self, *inputs))


def fitted(model, inputs, size=60):
    # As many examples as positions, so that one batch cannot tell them apart.
    starts = range(0, size, LENGTH)
    batches = [(take(inputs, slice(i, i + LENGTH)), torch.zeros(LENGTH)) for i in starts]
    return Novelty.fit(model, lambda x: call_model(model, x), batches, [], has_classes=False)


def scores_of(novelty, model, inputs):
    with novelty.watching(model) as scores:
        call_model(model, inputs)
    return scores()


def layers_of(novelty):
    return [tap.layer for tap in novelty.taps]


def tokens(filler=0):
    lengths = torch.randint(2, LENGTH + 1, (60, 1))
    return torch.randint(2, 20, (60, LENGTH)).where(torch.arange(LENGTH) < lengths, filler)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=options.get("batch_first", False))


def batch_first(net, ids):
    return net.body(net.words(ids), src_key_padding_mask=ids == 1)[:, 0]


def time_first(net, ids):
    return net.body(net.words(ids.T), src_key_padding_mask=ids == 1)[0]


def packed(net, ids):
    lengths = (ids != 1).sum(1)
    return net.body(pack_padded_sequence(net.words(ids), lengths, True, False))[1][0][0]


def last_state(net, ids):
    return net.body(net.words(ids.T))[0][(ids != 1).sum(1) - 1, torch.arange(len(ids))]


def convolved(net, ids):
    """The second convolution's positions are fewer than the mask's, so it cannot be read."""
    return net.body(net.words(ids).mT)[:, :, 0]


def as_image(net, ids):
    return net.body(net.words(ids)[:, None])[:, :, 0, 0]


TEXT_MODELS = {
    as_image: (lambda: nn.Conv2d(1, WIDTH, (2, WIDTH)), 1),
    batch_first: (lambda: encoder(batch_first=True), 7),
    time_first: (encoder, 7),
    packed: (lambda: nn.LSTM(WIDTH, WIDTH), 2),
    last_state: (lambda: nn.GRU(WIDTH, WIDTH), 2),
    convolved: (lambda: nn.Sequential(nn.Conv1d(WIDTH, 4, 2), nn.Conv1d(4, WIDTH, 1)), 2),
}


@pytest.mark.parametrize("function", TEXT_MODELS)
def test_a_text_scores_the_same_however_it_is_padded(function):
    body, num_taps = TEXT_MODELS[function]
    model, ids = Net(function, words=nn.Embedding(20, WIDTH), body=body()), tokens(1)
    novelty = fitted(model, ids)
    assert len(novelty.taps) == num_taps
    expected = scores_of(novelty, model, ids)
    assert_close(
        scores_of(novelty, model, F.pad(ids, (0, 5), value=1)), expected, rtol=0, atol=1e-3
    )
    alone = torch.cat([scores_of(novelty, model, row[row != 1][None]) for row in ids[:5]])
    assert_close(alone, expected[:5], rtol=0, atol=1e-3)


def test_an_embedding_names_padding_that_training_never_had():
    words, ids = nn.Embedding(20, WIDTH, padding_idx=1), torch.randint(2, 20, (60, LENGTH))
    model = Net(last_state, words=words, body=nn.GRU(WIDTH, WIDTH))
    novelty = fitted(model, ids)
    padded = scores_of(novelty, model, F.pad(ids, (0, 3), value=1))
    assert_close(padded, scores_of(novelty, model, ids), rtol=0, atol=1e-3)


def test_series_may_be_padded_at_the_start_with_any_number():
    model = Net(lambda net, x: net.body(x)[:, -1], body=nn.Linear(2, WIDTH))
    x = torch.randn(60, LENGTH, 2).where(tokens().flip(1)[..., None] > 0, -9)
    novelty, longer = fitted(model, x), F.pad(x, (0, 0, 4, 0), value=-9)
    assert_close(scores_of(novelty, model, longer), scores_of(novelty, model, x), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Bert", "GPT2"])
def test_a_transformers_model_ignores_what_its_mask_hides(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=20, pad_token_id=0, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    ids = tokens()
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    novelty = fitted(model, inputs)
    assert len(novelty.taps) == 8
    longer = {name: F.pad(values, (0, 4)) for name, values in inputs.items()}
    if kind == "Bert":  # GPT-2's head looks for the last token that is no padding.
        longer["input_ids"][:, -1] = 7
    expected = scores_of(novelty, model, inputs)
    assert_close(scores_of(novelty, model, longer), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_map_gives_each_channels_mean_and_root_mean_square(memory_format):
    model, x = nn.Conv2d(3, 2, 1), torch.randn(4, 3, 5, 7)
    (taps,) = find_taps(model, model, [(x, 4)])
    with reading(model, taps) as features:
        model(x.contiguous(memory_format=memory_format))
    assert_close(features[""], [x.mean((2, 3)), x.square().mean((2, 3)).sqrt()])


def test_a_segmentation_network_scores_images_of_any_size():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 3))
    batches = [(torch.randn(20, 1, 8, 8), torch.randint(2, (20, 8, 8))) for _ in range(5)]
    novelty = Novelty.fit(model, model, batches, [], has_classes=True)
    x = torch.randn(2, 1, 12, 9) * torch.tensor([1, 4]).view(2, 1, 1, 1)
    assert (scores_of(novelty, model, x) > 2).tolist() == [False, True]


def test_it_reads_first_calls_and_skips_layers_that_miss_some_rows():
    def function(net, x):
        x = net.twice(net.twice(x)) + net.twin(x)
        x[x[:, 0] > 0] += net.expert(x[x[:, 0] > 0])
        return x

    names = "twice", "twin", "expert", "never"
    model = Net(function, **{name: nn.Linear(WIDTH, WIDTH) for name in names})
    x = torch.randn(60, WIDTH)
    novelty = fitted(model, x)
    assert layers_of(novelty) == ["twice", "head"]
    with reading(model, novelty.taps) as features:
        model(x)
    assert torch.equal(features["twice"][0], x)


def test_a_pass_that_skips_a_layer_is_scored_by_the_others():
    model = Net(lambda net, x, extra=None: x if extra is None else x + net.body(extra))
    model.body, inputs = nn.Linear(2, WIDTH), (torch.randn(60, WIDTH), torch.randn(60, 2))
    novelty = fitted(model, inputs)
    assert layers_of(novelty) == ["body", "head"]
    assert scores_of(novelty, model, inputs[0]).median() < 1
    assert scores_of(novelty, model, 9 * inputs[0]).min() > 2
    with novelty.watching(model) as scores, pytest.raises(bnn.InputError, match="none of the"):
        scores()


def test_a_deep_or_wide_model_or_a_large_ensemble_is_read_in_part():
    networks = [
        nn.Sequential(nn.Linear(5000, 4), *(nn.Linear(4, 4) for _ in range(20))) for _ in range(5)
    ]
    novelty = fitted(Ensemble(networks), torch.randn(12, 5000), size=12)
    assert len(novelty.taps) == 3 * 8
    assert {"0.0", "0.20", "2.0", "2.20"} <= set(layers_of(novelty))
    assert max(novelty.distances.widths) <= 2048
