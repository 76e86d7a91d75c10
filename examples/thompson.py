"""Thompson sampling on a bandit made of scikit-learn's digits, against greedy and ε-greedy."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import bayesnn as bnn

ARMS, NOT_PULLED = 10, -100
ROUNDS_PER_UPDATE, STEPS, BATCH = 20, 15, 128
LIKELIHOOD = bnn.BernoulliLikelihood(ignore_index=NOT_PULLED)
# Each agent's best settings on seeds 100 and 101.
AGENTS = {
    "Thompson": {"lr": 0.01, "prior_std": 2.0},
    "Thompson, tempered": {"lr": 0.01, "prior_std": 0.3, "beta": 0.1},
    "Greedy": {"lr": 0.03, "weight_decay": 0.1},
    "ε-greedy": {"lr": 0.03, "weight_decay": 0.3, "epsilon": 0.05},
}


def deal(seed, rounds):
    """Each round shows a new image. Only the arm with its digit pays."""
    torch.manual_seed(seed)
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(digits))[:rounds]
    return images[order].float() / 8 - 1, digits[order]


@torch.no_grad()
def choose(model, context, epsilon):
    if torch.rand(()) < epsilon:
        return torch.randint(ARMS, ())
    with bnn.fixed_sample(model):  # One draw scores all the arms.
        return model(context).argmax()


def play(contexts, answers, *, lr, prior_std=None, beta=1.0, weight_decay=0.0, epsilon=0.0):
    """The reward of each round. With a prior, the network is Bayesian."""
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, ARMS))
    if prior_std:
        model = bnn.bayesianize(model, prior=bnn.GaussianPrior(std=prior_std), init_std=0.05)
        optimizer = bnn.ELBOAdam(model, num_data=1, beta=beta, lr=lr)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    # The likelihood scores only the arm that was pulled.
    rewards = torch.full((len(answers), ARMS), float(NOT_PULLED))
    for now, (context, answer) in enumerate(zip(contexts, answers, strict=True)):
        arm = choose(model, context, epsilon)
        rewards[now, arm] = arm == answer
        if (seen := now + 1) % ROUNDS_PER_UPDATE == 0:
            optimizer.num_data = seen  # So the posterior narrows as rewards come in.
            for rows in torch.randint(seen, (STEPS, BATCH)):
                optimizer.zero_grad()
                LIKELIHOOD.mean_nll(model(contexts[rows]), rewards[rows]).backward()
                optimizer.step()
    return rewards.amax(1)


def mean_and_error(rewards):
    by_seed = 100 * rewards.mean(1)
    return f"{by_seed.mean():.1f} ± {by_seed.std() / len(by_seed) ** 0.5:.1f}%"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1500, help="at most 1,797")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    for name, settings in AGENTS.items():
        games = [play(*deal(seed, arguments.rounds), **settings) for seed in range(arguments.seeds)]
        rewards = torch.stack(games)
        overall, late = mean_and_error(rewards), mean_and_error(rewards[:, -300:])
        print(f"{name}: {overall} of rounds pay, and {late} of the last 300")
