"""Fine-tune a timm model on class directories, and audit it before and after adversarial training."""

import argparse
from pathlib import Path

import timm

import feint

EPS = 2 / 255


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with a subdirectory of images for each class")
    parser.add_argument("--model", default="hf-hub:timm/resnet18.a1_in1k", help="a timm model name")
    parser.add_argument("--size", type=int, default=64, help="the input size; use 224 for photos")
    parser.add_argument("--steps", type=int, default=200, help="for training, and again for hardening")
    parser.add_argument("--audited", type=int, default=50, help="the number of images to audit")
    parser.add_argument("--out", type=Path, default=Path("fine-tuning-run"))
    options = parser.parse_args(arguments)

    classes = sorted(path.name for path in options.directory.glob("[!.]*") if path.is_dir())
    net = timm.create_model(options.model, pretrained=True, num_classes=len(classes))
    model = feint.Classifier(
        net,
        mean=net.pretrained_cfg["mean"],
        std=net.pretrained_cfg["std"],
        classes=classes,
        preprocessing=feint.Preprocessing((options.size, options.size), interpolation="bicubic"),
    )
    train, test = feint.load_data(options.directory, model).split()
    training_options = {"steps": options.steps, "lr": 1e-3, "batch_size": 32}

    tuned = feint.train(model, train, **training_options)
    print(feint.audit(tuned, test[: options.audited], eps=EPS, out=options.out / "before").finding())

    hardened = feint.harden(tuned, train, eps=EPS, against="per-image", attack_steps=2, **training_options)
    print(feint.audit(hardened, test[: options.audited], eps=EPS, out=options.out / "after").finding())
    feint.save_model(hardened, options.out / "hardened")


if __name__ == "__main__":
    main()
