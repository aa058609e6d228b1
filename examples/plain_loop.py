"""Adversarial training in a plain PyTorch loop, with an `eps` ramp and a weight average."""

import argparse

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import feint


def train_model(model, data, eps, epochs):
    loader = DataLoader(data, batch_size=32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95), use_buffers=True)
    adversarial_loss, step_count = feint.AdversarialLoss(eps=0.0, method="pgd"), epochs * len(loader)
    model.train()
    for epoch in range(epochs):
        for step, (images, labels) in enumerate(loader, start=epoch * len(loader)):
            adversarial_loss.eps = eps * min(1.0, 4 * step / step_count)
            optimizer.zero_grad()
            adversarial_loss(model, images, labels).backward()
            optimizer.step()
            average.update_parameters(model)
    return average.module.eval()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(arguments)
    train, test = (feint.load_data("mnist-sample", split=split) for split in ("train", "test"))
    model = train_model(feint.load_model("small-cnn"), train, options.eps, options.epochs)
    print(feint.audit(model, test[:100], eps=options.eps).finding())


if __name__ == "__main__":
    main()
