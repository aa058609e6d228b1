"""Adversarial training with Lightning, on any accelerator, precision and number of devices."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader

import feint


class RobustClassifier(lightning.LightningModule):
    def __init__(self, model, eps):
        super().__init__()
        self.model, self.eps = model, eps
        self.adversarial_loss = feint.AdversarialLoss(eps, method="trades")

    def training_step(self, batch):
        ramp = 4 * self.global_step / self.trainer.estimated_stepping_batches
        self.adversarial_loss.eps = self.eps * min(1.0, ramp)
        return self.adversarial_loss(self.model, *batch)

    def validation_step(self, batch):
        images, labels = batch
        adversarial_images = feint.perturb_batch(self.model, images, labels, eps=self.eps, steps=10)
        is_correct = self.model(adversarial_images).argmax(1) == labels
        self.log("pgd_accuracy", is_correct.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train_model(model, data, eps, epochs, **trainer_options):
    train, validation = data.split()
    trainer = lightning.Trainer(
        max_epochs=epochs, logger=False, enable_checkpointing=False, **trainer_options
    )
    loaders = DataLoader(train, batch_size=32, shuffle=True), DataLoader(validation, batch_size=128)
    trainer.fit(RobustClassifier(model, eps).train(), *loaders)
    return model.eval()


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
