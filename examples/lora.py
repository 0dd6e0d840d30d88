"""Fine-tune a language model with LoRA on two processes, export it, and generate from the export.

    python examples/lora.py                  # on the text of Python's language reference
    python examples/lora.py --text book.txt

Needs `transformers`. Stop it in any way: the same command line goes on from its last checkpoint.
"""

import argparse
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen as L
from fulmen.callbacks import ModelCheckpoint

IGNORED = -100


class Adapted(nn.Module):
    """A frozen GPT-2 layer, whose weight is (inputs, outputs), plus a trained product of low rank."""

    def __init__(self, base, rank=8):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base = base
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up

    def merged(self):
        self.base.weight.data += self.down.data @ self.up.data
        return self.base


class FineTuning(L.LightningModule):
    def __init__(self, name, learning_rate=2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False).train()
        for block in self.model.transformer.h:
            block.attn.c_attn = Adapted(block.attn.c_attn)

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        # The loss is a mean over the tokens that are predicted, which are all but each row's first.
        return {"loss": loss, "loss_weight": (batch["labels"][:, 1:] != IGNORED).sum()}

    def configure_optimizers(self):
        return torch.optim.AdamW([it for it in self.parameters() if it.requires_grad], self.hparams.learning_rate)

    def merge_adapters(self):
        for block in self.model.transformer.h:
            block.attn.c_attn = block.attn.c_attn.merged()


def paragraphs(path):
    text = "\n\n".join(pydoc_data.topics.topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    return [" ".join(words) for paragraph in text.split("\n\n") if len(words := paragraph.split()) > 8]


def collator(tokenizer, length):
    def collate(texts):
        batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}

    tokenizer.pad_token = tokenizer.eos_token
    return collate


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file, with empty lines between its paragraphs")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("lora"))
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4, help="on each process")
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a paragraph")
    parser.add_argument("--prompt", default="An exception is")
    arguments = parser.parse_args()
    if arguments.text is not None and not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    return arguments


def main():
    arguments = parse_arguments()
    L.seed_everything(0, verbose=False)
    tokenizer, task = AutoTokenizer.from_pretrained(arguments.model), FineTuning(arguments.model)
    collate = collator(tokenizer, arguments.length)
    loader = DataLoader(paragraphs(arguments.text), arguments.batch_size, shuffle=True, collate_fn=collate)
    saver = ModelCheckpoint(
        arguments.output / "checkpoints",
        every_n_train_steps=arguments.save_every,
        save_last=True,
        save_trainable_only=True,
    )
    trainer = L.Trainer(
        devices=arguments.devices,
        max_steps=arguments.steps,
        weighted_loss=True,
        micro_batch_size="auto",
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        validate_at_end=True,
        callbacks=[saver],
        default_root_dir=arguments.output,
    )
    trainer.fit(task, loader, ckpt_path="last")

    task.merge_adapters()
    merged, export = arguments.output / "merged.ckpt", arguments.output / "export"
    trainer.save_checkpoint(merged, weights_only=True)
    if trainer.is_global_zero:
        command = ["export", merged, export / "model.safetensors", "--prefix", "model."]
        subprocess.run([sys.executable, "-m", "fulmen", *command], check=True)
        task.model.config.save_pretrained(export)
        tokenizer.save_pretrained(export)
        prompt = tokenizer(arguments.prompt, return_tensors="pt")
        model = AutoModelForCausalLM.from_pretrained(export)
        tokens = model.generate(**prompt, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
        print("Generated:", tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
