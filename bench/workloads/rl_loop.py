# mypy: disable-error-code="import-not-found"
"""Actor-critic learning with the environment on the host: each step is an upload, a small network
and a download. The task is to steer points to the origin."""

import torch
from _timing import DEVICE, report, require
from torch import Tensor, nn
from torch.distributions import Categorical

WORLDS, HORIZON, HIDDEN, DISCOUNT = 64, 32, 128, 0.8
MOVES = 0.1 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])


def network(outputs: int) -> nn.Module:
    layers = nn.Linear(2, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(HIDDEN, outputs)).to(DEVICE)


torch.manual_seed(0)
torch.set_num_threads(1)
actor, critic = network(len(MOVES)), network(1)
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=2e-3)
final_distances: list[float] = []


def play() -> tuple[Tensor, Tensor, Tensor]:
    """Returns what was seen and done, and the discounted rewards that followed."""
    places = 2 * torch.rand(WORLDS, 2) - 1
    seen, done, rewards = [], [], []
    for _ in range(HORIZON):
        seen.append(places.to(DEVICE))
        done.append(Categorical(logits=actor(seen[-1])).sample())
        moved = places + MOVES[done[-1].cpu()]
        rewards.append(places.norm(dim=1) - moved.norm(dim=1))
        places = moved
    final_distances.append(places.norm(dim=1).mean().item())
    for step in reversed(range(HORIZON - 1)):
        rewards[step] += DISCOUNT * rewards[step + 1]
    return torch.cat(seen), torch.cat(done), torch.cat(rewards).to(DEVICE)


def play_and_learn() -> None:
    with torch.no_grad():
        seen, done, returns = play()
    surprise = returns - critic(seen)[:, 0]
    advantage = (surprise / surprise.std()).detach()
    loss = surprise.square() - advantage * Categorical(logits=actor(seen)).log_prob(done)
    optimiser.zero_grad()
    loss.mean().backward()
    optimiser.step()


report("environment_step", play_and_learn, HORIZON)
require(min(final_distances) < final_distances[0] / 2, "the policy did not learn")
