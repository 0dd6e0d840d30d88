"""Fine-tune DistilGPT2 on a text file, with Fabric on two processes.

    python examples/finetune_gpt2.py book.txt

Needs `transformers`. The same command line continues a run that was stopped, from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen as L


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="where the checkpoint goes")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--strategy", default="ddp", help="'fsdp' shards the model")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2, help="on each process")
    parser.add_argument("--block-size", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    return arguments


def read_blocks(arguments, tokenizer):
    """The text's tokens as rows of equal length: those to train on, and a last tenth to validate on."""
    tokens = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    count = len(tokens) // arguments.block_size
    if count < 2:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens. It needs at least {2 * arguments.block_size}.")
    blocks = torch.tensor(tokens[: count * arguments.block_size]).reshape(count, -1)
    held_out = max(1, count // 10)
    return blocks[:-held_out], blocks[-held_out:]


@torch.no_grad()
def validate(fabric, model, loader):
    model.eval()
    losses = torch.stack([model(input_ids=batch, labels=batch).loss for batch in loader])
    model.train()
    return fabric.all_reduce(losses.mean()).item()


def main():
    arguments = parse_arguments()
    fabric = L.Fabric(devices=arguments.devices, strategy=arguments.strategy)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    with fabric.rank_zero_first():  # one process downloads, and the others find the files in the cache
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate))
    training, validation = read_blocks(arguments, tokenizer)
    training, validation = fabric.setup_dataloaders(
        DataLoader(training, arguments.batch_size, shuffle=True), DataLoader(validation, arguments.batch_size)
    )

    checkpoint = arguments.output / "last.ckpt"
    state = {"model": model, "optimizer": optimizer, "loader": training, "step": 0}
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    fabric.print(f"step {state['step']}: validation loss {validate(fabric, model, validation):.3f}")

    while state["step"] < arguments.steps:
        for batch in training:
            loss = model(input_ids=batch, labels=batch).loss
            optimizer.zero_grad()
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            step = state["step"] = state["step"] + 1
            if step % 10 == 0:
                fabric.print(f"step {step}: training loss {fabric.all_reduce(loss.detach()).item():.3f}")
            if step % arguments.save_every == 0 or step == arguments.steps:
                fabric.save(checkpoint, state)
            if step == arguments.steps:
                break
    fabric.print(f"step {state['step']}: validation loss {validate(fabric, model, validation):.3f}")


if __name__ == "__main__":
    main()
