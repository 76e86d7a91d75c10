"""The report's terms in plain words. The page explains each where it first appears."""

import re

TERMS = {
    "Constant guess": "what the training rows say on average, whatever the input.",
    "Linear model": "a weighted sum of the inputs, which is the simplest model that reads them.",
    "Boosted trees": "many small decision trees, which is the usual strong model for a table.",
    "Accuracy": "the share of predictions that are right.",
    "NLL": "the log loss, or how surprised the model is by the true answers. Lower is better.",
    "AUC": "how often an example of a class gets a higher probability of it than another example "
    "does. Chance is 0.5, and 1 is perfect.",
    "Average precision": "the share of a class's predictions that are right, averaged over the "
    "thresholds. Higher is better.",
    "Recall": "the share of a class that is found.",
    "Precision": "the share of the predictions of a class that are right.",
    "RMSE": "the root mean squared error, in the target's units. Large errors weigh most. Lower is "
    "better.",
    "CRPS": "an error in the target's units that also rewards an honest range around each "
    "prediction. Lower is better.",
    "Lead": "how much better the first run scores than that baseline, compared row by row. It is "
    "sure only if both ends are above 0.",
    "Confidence": "the probability that the model gives to the class that it predicts.",
    "ECE": "the average gap between confidence and accuracy. Chance inflates it, so an interval "
    "that reaches 0 shows no fault.",
    "90% interval": "the range that should hold the actual value nine times in ten.",
    "Coverage": "the share of actual values that lie in their interval.",
    "Split coverage": "coverage, with a value that ties with an interval's end counted only in "
    "part. A right model's equals the level.",
    "Conformal set": "a list of classes, sized on held-out examples so that it usually holds the "
    "true one.",
    "Std": "standard deviation. For a prediction, it is the size of error that the model expects.",
    "OOD": "out of distribution, or unlike the training data.",
    "AUROC": "how often an unfamiliar input scores higher than a test input. Chance is 0.5, and 1 "
    "is perfect.",
    "Novelty": "how far an input is from the training examples, as the network's layers see it.",
    "Entropy": "how widely a prediction is spread over the classes.",
    "Epistemic": "due to too little data, so that more would remove it.",
    "Aleatoric": "due to noise, so that more data would not remove it.",
    "Widened": "made less sure where novelty is high.",
    "Validation": "the examples that are set aside to tune the model. They are not the test ones.",
    "Epoch": "one pass of training over the data.",
    "Posterior": "the distribution that training has learnt for the weights.",
    "Prior": "the distribution that the weights are given before any data.",
    "ELBO": "what Bayesian training maximises: the fit to the data, less a cost for complexity. "
    "Higher is better.",
    "KL": "how far the posterior is from the prior.",
    "Nats": "the unit of a natural logarithm.",
    "Draw": "one set of weights, taken at random from the posterior.",
    "Moments": "means and variances, carried through the network in one pass in place of draws.",
    "Tempered": "trained with the KL multiplied by beta.",
    "Brier score": "the squared error of the probabilities. Lower is better.",
    "AUPR": "how cleanly a score picks out the unfamiliar inputs, averaged over its thresholds. "
    "Higher is better.",
    "FPR at 95% TPR": "the share of test inputs that are flagged by a threshold that catches 95% "
    "of the unfamiliar ones. Lower is better.",
    "Importance-weighted bound": "a tighter form of the ELBO.",
    "Effective sample size": "how many draws carry that bound. Near 1, the bound is loose.",
    "Standard error": "how much a figure changes with the random draws.",
}


def pattern(term: str) -> str:
    """It matches the term's plural too, but not the end of a longer term."""
    return rf"(?i)(?<!average )\b{term}s?\b"


class Glossary:
    """Remembers which terms a page has yet to explain."""

    def __init__(self) -> None:
        self._left = dict(TERMS)

    def explain(self, *texts: str) -> dict[str, str]:
        """The new terms in these texts, and any that their meanings use."""
        text = re.sub(r"“.*?”|--[\w-]+", "", " ".join(texts))  # Users' names, and flags.
        new = [term for term in self._left if re.search(pattern(term), text)]
        meanings = {term: self._left.pop(term) for term in new}
        return meanings | self.explain(*meanings.values()) if meanings else {}
