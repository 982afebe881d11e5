"""Pretrains BERT as a masked language model, in phases of growing sequence length."""

import argparse
import os
import random
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertTokenizer,
    DataCollatorForLanguageModeling,
    get_linear_schedule_with_warmup,
)

from tunery import job


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", type=Path, required=True)
    parser.add_argument("--corpus", type=Path, default="data/corpus.txt", help="one passage a line")
    parser.add_argument("--vocab", type=Path, default="data/vocab.txt", help="one WordPiece token a line")
    parser.add_argument("--out", type=Path, default="outputs/model")
    return parser.parse_args()


def join_ranks() -> torch.device:
    """From torchrun's variables, where they are set."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


class Corpus:
    def __init__(self, path: Path, tokenizer: BertTokenizer) -> None:
        with path.open(encoding="utf-8") as lines:
            self.passages = [line for line in lines if line.strip()]
        self.tokenizer, self.mask = tokenizer, DataCollatorForLanguageModeling(tokenizer)

    def draw(self, count: int, length: int) -> Any:
        texts = random.choices(self.passages, k=count)
        return self.mask([self.tokenizer(text, truncation=True, max_length=length) for text in texts])


def main() -> None:
    args, device = arguments(), join_ranks()
    config = yaml.safe_load(args.config.read_text())
    phases = config["phases"]
    starts = [sum(phase["steps"] for phase in phases[:number]) for number in range(len(phases) + 1)]
    tokenizer = BertTokenizer(vocab=str(args.vocab))
    corpus = Corpus(args.corpus, tokenizer)

    torch.manual_seed(config["seed"])
    bert = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **config["model"])).to(device)
    model = DistributedDataParallel(bert) if dist.is_initialized() else bert
    optimizer = torch.optim.AdamW(bert.parameters(), lr=config["learning_rate"])
    schedule = get_linear_schedule_with_warmup(optimizer, config["warmup_steps"], starts[-1])
    parts = {"model": bert, "optimizer": optimizer, "schedule": schedule}

    # The number that is kept with each checkpoint is its phase.
    first_phase = job.life_state()
    step = starts[first_phase]
    if folder := job.resume_dir():
        saved = torch.load(folder / "state.pt", map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    for number, phase in enumerate(phases[first_phase:], start=first_phase):
        if job.rank() == 0:
            print(f"Phase {number}, with up to {phase['length']} tokens, after step {step}.")
        while step < starts[number + 1]:
            step += 1
            # Passages, masks and dropout follow from the step, so a checkpoint needs no random state.
            random.seed(f"{config['seed']} {step} {job.rank()}")
            torch.manual_seed(random.getrandbits(32))
            batch = corpus.draw(phase["batch_size"], phase["length"])
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(**batch.to(device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(bert.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % config["log_every"] == 0:
                job.log(step=step, total_steps=starts[-1], train_loss=loss.item(), phase=number)

            stop = job.should_suspend()
            if stop or step % config["checkpoint_every"] == 0:
                with job.checkpoint(step, life_state=number) as folder:
                    if job.rank() == 0:
                        state = {name: part.state_dict() for name, part in parts.items()}
                        torch.save({**state, "step": step}, folder / "state.pt")
            if stop:
                job.suspend()

    if job.rank() == 0:
        bert.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    try:
        main()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
