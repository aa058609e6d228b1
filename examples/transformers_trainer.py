"""Adversarial training with Transformers' `Trainer`. Batches hold pixels in [0, 1]; the loss normalizes."""

import argparse
import tempfile

import torch
import transformers

import feint

MEAN, STD = 0.13, 0.31  # with an image processor, take its values and pass it do_normalize=False


class AdversarialTrainer(transformers.Trainer):
    def __init__(self, *arguments, eps, **options):
        super().__init__(*arguments, **options)
        self.eps, self.adversarial_loss = eps, feint.AdversarialLoss(eps)
        self.model_accepts_loss_kwargs = False  # the loss is a mean, which gradient accumulation must divide

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ramp = 4 * self.state.global_step / self.state.max_steps if model.training else 1.0
        self.adversarial_loss.eps = self.eps * min(1.0, ramp)
        classifier = feint.Classifier(model, mean=MEAN, std=STD)
        loss = self.adversarial_loss(classifier, inputs["pixel_values"], inputs["labels"])
        return (loss, {"logits": classifier(inputs["pixel_values"])}) if return_outputs else loss


def collate_batch(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


def train_model(net, data, eps, epochs, **trainer_options):
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=epochs,
            per_device_train_batch_size=32,
            learning_rate=5e-3,
            save_strategy="no",
            **trainer_options,
        )
        AdversarialTrainer(net, arguments, collate_batch, train_dataset=data, eps=eps).train()
    return feint.Classifier(net, mean=MEAN, std=STD).eval()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(arguments)
    train, test = (feint.load_data("mnist-sample", split=split) for split in ("train", "test"))
    config = transformers.ResNetConfig(
        num_channels=1,
        embedding_size=32,
        hidden_sizes=[32, 64],
        depths=[1, 1],
        layer_type="basic",
        num_labels=10,
    )
    model = train_model(transformers.ResNetForImageClassification(config), train, options.eps, options.epochs)
    print(feint.audit(model, test[:100], eps=options.eps).finding())


if __name__ == "__main__":
    main()
