"""Fine-tunes a timm model with accelerate, with a checkpoint after each epoch."""

import argparse
from pathlib import Path

import timm
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from timm.models import save_for_hf
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from tunery import job

Batches = DataLoader[tuple[torch.Tensor, int]]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds train/CLASS and valid/CLASS")
    parser.add_argument("--base", type=Path, required=True, help="a timm model's folder")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--precision", choices=["no", "bf16"], default="no")
    return parser.parse_args()


@torch.no_grad()
def accuracy(accelerator: Accelerator, model: torch.nn.Module, batches: Batches) -> float:
    model.eval()
    hits = [accelerator.gather_for_metrics(model(images).argmax(-1) == labels) for images, labels in batches]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    args = arguments()
    accelerator = Accelerator(mixed_precision=args.precision)
    set_seed(0)

    train, valid = ImageFolder(args.data / "train"), ImageFolder(args.data / "valid")
    if train.classes != valid.classes:
        job.fail(f"Only one of the splits has {', '.join(sorted({*train.classes} ^ {*valid.classes}))}.")
    model = timm.create_model(f"local-dir:{args.base}", pretrained=True, num_classes=len(train.classes))
    data_config = timm.data.resolve_data_config({"img_size": args.image_size}, model=model)
    train.transform = timm.data.create_transform(**data_config, is_training=True, color_jitter=0)
    valid.transform = timm.data.create_transform(**data_config)

    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    model, optimizer, train_batches, valid_batches = accelerator.prepare(
        model,
        optimizer,
        DataLoader(train, args.batch_size, shuffle=True, drop_last=True, num_workers=args.workers),
        DataLoader(valid, args.batch_size, num_workers=args.workers),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train_batches))
    accelerator.register_for_checkpointing(schedule)
    if folder := job.resume_dir():
        accelerator.load_state(folder)

    # The number that is kept with each checkpoint is the count of finished epochs.
    for epoch in range(job.life_state(), args.epochs):
        model.train()
        set_seed(epoch * accelerator.num_processes + accelerator.process_index)
        train_batches.set_epoch(epoch)
        for step, (images, labels) in enumerate(train_batches, start=epoch * len(train_batches) + 1):
            loss = cross_entropy(model(images), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            job.log(step=step, train_loss=accelerator.reduce(loss, "mean").item())

        scores = {"valid_accuracy": accuracy(accelerator, model, valid_batches)}
        accelerator.print(f"Epoch {epoch + 1} of {args.epochs}: {scores['valid_accuracy']:.1%} right.")
        job.log(step=step, epoch=epoch + 1, **scores)
        with job.checkpoint(step, life_state=epoch + 1, metrics=scores) as folder:
            accelerator.save_state(folder)
        if job.should_suspend():
            job.suspend()

    if accelerator.is_main_process:
        tuned, labels = accelerator.unwrap_model(model), {"label_names": train.classes}
        save_for_hf(tuned, args.out, labels, safe_serialization=True, data_config=data_config)
    accelerator.end_training()


if __name__ == "__main__":
    main()
