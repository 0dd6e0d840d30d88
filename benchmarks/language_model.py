"""The step of examples/lora.py in fulmen and in the Hugging Face Trainer, as a ratio to a hand-written loop.

All run in one process, in turns, on the same batches and without dropout, and must end on the same loss. A round's
time is that from its first update to its last. A figure is the median ratio, followed by the lowest and the highest.
"""

import argparse
import contextlib
import io
import logging
import pathlib
import runpy
import statistics
import tempfile
import time
import warnings

import torch
import transformers
from torch.utils.data import DataLoader

import fulmen

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "lora.py"))
ACCUMULATE, BATCH_SIZE, CLIP = 2, 4, 1.0


def by_hand(task, optimizer, loader, folder):
    batches = iter(loader)
    for window in zip(*[batches] * ACCUMULATE, strict=True):
        counts = [(batch["labels"][:, 1:] != EXAMPLE["IGNORED"]).sum() for batch in window]
        optimizer.zero_grad()
        for batch, count in zip(window, counts, strict=True):
            (task.model(**batch, use_cache=False).loss * count / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP)
        optimizer.step()


def with_fulmen(task, optimizer, loader, folder):
    task.configure_optimizers = lambda: optimizer
    flags = {"accumulate_grad_batches": ACCUMULATE, "gradient_clip_val": CLIP, "default_root_dir": folder}
    flags |= {"weighted_loss": True, "micro_batch_size": "auto", "enable_checkpointing": False}
    fulmen.Trainer(accelerator="cpu", max_epochs=1, **flags).fit(task, loader)


def with_transformers(task, optimizer, loader, folder):
    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    flags = {"gradient_accumulation_steps": ACCUMULATE, "max_grad_norm": CLIP, "num_train_epochs": 1, "use_cpu": True}
    settings = transformers.TrainingArguments(folder, save_strategy="no", report_to=[], **flags)
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    InOrder(task.model, settings, train_dataset=loader.dataset, optimizers=(optimizer, constant)).train()


def timed(contender, name, loader):
    """The seconds for each step, and the loss on the first batch afterwards."""
    torch.manual_seed(0)
    task, stamps = EXAMPLE["FineTuning"](name), []
    for dropout in (it for it in task.modules() if isinstance(it, torch.nn.Dropout)):
        dropout.p = 0.0
    optimizer = task.configure_optimizers()
    optimizer.register_step_post_hook(lambda *_: stamps.append(time.process_time()))
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        contender(task, optimizer, loader, folder)
    with torch.no_grad():
        return (stamps[-1] - stamps[0]) / (len(stamps) - 1), task.model(**next(iter(loader))).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    collate = EXAMPLE["collator"](transformers.AutoTokenizer.from_pretrained(options.model), 64)
    texts = EXAMPLE["paragraphs"](None)[: options.steps * ACCUMULATE * BATCH_SIZE]
    loader = DataLoader(texts, BATCH_SIZE, collate_fn=collate)
    contenders = {"by hand": by_hand, "fulmen": with_fulmen, "Hugging Face Trainer": with_transformers}
    names, results = list(contenders), {name: [] for name in contenders}
    for turn in range(options.rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            results[name].append(timed(contenders[name], options.model, loader))
    base = results["by hand"]
    for name, rounds in results.items():
        if abs(rounds[0][1] - base[0][1]) > 1e-3:
            raise SystemExit(f"{name} ended on the loss {rounds[0][1]:.4f}, the hand-written loop on {base[0][1]:.4f}.")
        ratios = [mine[0] / theirs[0] for mine, theirs in zip(rounds, base, strict=True)]
        seconds, spread = statistics.median(it[0] for it in rounds), f"({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {name} | {seconds:.2f} s | {statistics.median(ratios):.3f} {spread} | {rounds[0][1]:.4f} |")


if __name__ == "__main__":
    main()
