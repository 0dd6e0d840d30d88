"""The step of examples/lora.py in fulmen and in the Hugging Face Trainer, as a ratio to a hand-written loop.

All train on the same batches without dropout, and must end on the same loss. A step takes seconds, and the speed of a
shared machine changes more in that time than the contenders differ. So the three run at once on one core, begin each
step together, and count their own CPU time. Processes still differ by a few percent, so each round has new ones.

The columns: a step's time; the median ratio of the rounds, with the lowest and the highest; the part of a step that is
outside the model's forward and backward passes, which is where the contenders differ; and the loss afterwards.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import pathlib
import runpy
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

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


class PassClock:
    """Adds up the CPU time of a model's forward and backward passes."""

    def __init__(self, model):
        self.seconds = 0.0
        model.register_forward_pre_hook(self.start)
        model.register_forward_hook(self.end_forward)
        trained = [it for it in model.parameters() if it.requires_grad]
        torch.autograd.graph.register_multi_grad_hook(trained, self.stop)

    def start(self, *_):
        self.started = time.process_time()

    def stop(self, *_):
        self.seconds += time.process_time() - self.started

    def end_forward(self, model, inputs, outputs):
        self.stop()
        if outputs.loss.requires_grad:
            outputs.loss.register_hook(self.start)


def timed(contender, options, barrier):
    """The mean seconds of the steps after the first, those outside the passes, and the loss on the first batch."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    collate = EXAMPLE["collator"](transformers.AutoTokenizer.from_pretrained(options.model), 64)
    texts = EXAMPLE["paragraphs"](None)[: options.steps * ACCUMULATE * BATCH_SIZE]
    loader = DataLoader(texts, BATCH_SIZE, collate_fn=collate)
    task, stamps = EXAMPLE["FineTuning"](options.model), []
    for dropout in (it for it in task.modules() if isinstance(it, torch.nn.Dropout)):
        dropout.p = 0.0

    def end_step(*_):
        barrier.wait(timeout=300)
        stamps.append((time.process_time(), passes.seconds))

    optimizer, passes = task.configure_optimizers(), PassClock(task.model)
    optimizer.register_step_post_hook(end_step)
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        contender(task, optimizer, loader, folder)
    with torch.no_grad():
        loss = task.model(**next(iter(loader))).loss.item()
    whole, in_passes = ((end - start) / (len(stamps) - 1) for start, end in zip(stamps[0], stamps[-1], strict=True))
    return whole, whole - in_passes, loss


def run_round(contenders, options):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(contenders), spawn) as pool:
        barrier = manager.Barrier(len(contenders))
        jobs = {name: pool.submit(timed, contender, options, barrier) for name, contender in contenders.items()}
        return {name: job.result() for name, job in jobs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    contenders = {"By hand": by_hand, "fulmen": with_fulmen, "Hugging Face Trainer": with_transformers}
    rounds = [run_round(contenders, options) for _ in range(options.rounds)]
    expected = rounds[0]["By hand"][2]
    for name in contenders:
        seconds, outside, loss = map(statistics.median, zip(*(it[name] for it in rounds), strict=True))
        if abs(loss - expected) > 1e-3:
            raise SystemExit(f"{name} ended on the loss {loss:.4f}, the hand-written loop on {expected:.4f}.")
        ratios = [it[name][0] / it["By hand"][0] for it in rounds]
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {name} | {seconds:.2f} s | {ratio} | {outside * 1000:.0f} ms | {loss:.4f} |")


if __name__ == "__main__":
    main()
