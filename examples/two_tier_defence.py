"""Break a defense that routes each image to a network trained against its predicted class."""

import torch
from experiment import Experiment
from torch import nn


class TwoTierModel(nn.Module):
    def __init__(self, router, experts, soft_routing):
        super().__init__()
        self.router, self.experts, self.soft_routing = router, nn.ModuleList(experts), soft_routing

    def forward(self, images):
        router_logits = self.router(images)
        expert_logits = torch.stack([expert(images) for expert in self.experts], 1)
        if self.soft_routing:  # a mixture instead of the argmax, so that gradients reach the router
            return (router_logits.log_softmax(1)[:, :, None] + expert_logits.log_softmax(2)).logsumexp(1)
        return expert_logits[torch.arange(len(images)), router_logits.argmax(1)]


def train_expert(experiment, target):
    model = experiment.model
    for seed in range(2):
        model = experiment.train_against_target(model, target, seed)
    return model


def main(arguments=None):
    experiment = Experiment(__doc__, arguments)
    experts = [train_expert(experiment, target) for target in range(10)]
    defense = TwoTierModel(experiment.model, experts, soft_routing=False)
    source_models = {
        "Attack on the router alone": experiment.model,
        "Adaptive attack": TwoTierModel(experiment.model, experts, soft_routing=True),
    }
    for title, source in source_models.items():
        score = experiment.run_universal_attack(source).score(defense, experiment.test)
        print(f"{title}: mean success rate {score.rate:.1%}, lowest accuracy {min(score.accuracy):.1%}")


if __name__ == "__main__":
    main()
