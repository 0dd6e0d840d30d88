"""`fulmen export` of peft models, loaded back with peft and `transformers`."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from small import quiet
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.command import export

TOKENS = torch.randint(1, 30, (8, 6), generator=torch.Generator().manual_seed(0))
Llama = transformers.LlamaForCausalLM


def new_base(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return Llama(transformers.LlamaConfig(vocab_size=30, attention_bias=True, **sizes))


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], **options})


class Tuned(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam([it for it in self.parameters() if it.requires_grad], 0.05)


def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def trained(model, only_adapter=False):
    before, saver = logits(model), ModelCheckpoint(".", "run", save_trainable_only=only_adapter)
    quiet(callbacks=[saver]).fit(Tuned(model), DataLoader(TOKENS, 4))
    assert not torch.allclose(logits(model), before, atol=1e-3)
    return logits(model)


@pytest.fixture
def base():
    new_base().save_pretrained("base")
    return Llama.from_pretrained("base")


@pytest.mark.parametrize("only_adapter", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        lora(task_type="CAUSAL_LM"),
        lora(use_dora=True, bias="all"),
        lora(modules_to_save=["lm_head"], target_modules=["embed_tokens", "up_proj"]),
        lora(init_lora_weights="pissa"),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
)
def test_both_folders_give_the_trained_models_outputs(base, config, only_adapter, capsys):
    model = peft.get_peft_model(base, config, adapter_name="mine")
    model.base_model.model.model.norm.weight.requires_grad_()
    expected = trained(model, only_adapter)
    assert export.main(["run.ckpt", "adapter"]) == 0
    assert "LlamaForCausalLM.from_pretrained('base')" in capsys.readouterr().out
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(Llama.from_pretrained("base"), "adapter")), expected
    )
    assert export.main(["run.ckpt", "merged", "--merge"]) == 0
    shutil.rmtree("base")
    torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained("merged")), expected)


def test_a_base_that_exists_nowhere_else_is_written_too_and_a_file_gets_a_folder_beside_it():
    expected = trained(peft.get_peft_model(new_base(), lora(task_type="CAUSAL_LM")))
    assert export.main(["run.ckpt", "out/model.safetensors", "--prefix", "model"]) == 0
    assert Path("out/model.safetensors").exists()
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("out/model-adapter")), expected)


def test_an_adapter_that_transformers_has_added_and_a_learned_prompt(base, capsys):
    base.add_adapter(lora())
    expected = trained(base, only_adapter=True)
    assert export.main(["run.ckpt", "merged", "--merge"]) == 0
    torch.testing.assert_close(logits(Llama.from_pretrained("merged")), expected)

    Path("run.ckpt").unlink()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    expected = trained(peft.get_peft_model(Llama.from_pretrained("base"), prompt))
    assert export.main(["run.ckpt", "prompt"]) == 0 and export.main(["run.ckpt", "no", "--merge"]) == 1
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("prompt")), expected)


def test_a_missing_or_other_base_is_not_merged_into(capsys):
    expected = trained(peft.get_peft_model(new_base(), lora()), only_adapter=True)
    new_base().save_pretrained("same"), new_base(1).save_pretrained("other")
    assert export.main(["run.ckpt", "adapter"]) == 0
    assert "without its base. To load it" in capsys.readouterr().out
    for flags, words in (([], "Give one as --base"), (["--base", "other"], "not trained on 'other'")):
        assert export.main(["run.ckpt", "merged", "--merge", *flags]) == 1
        assert words in capsys.readouterr().err and not Path("merged").exists()
    assert export.main(["run.ckpt", "merged", "--merge", "--base", "same"]) == 0
    torch.testing.assert_close(logits(Llama.from_pretrained("merged")), expected)


def test_a_checkpoint_that_does_not_describe_its_adapter(base, capsys):
    expected = trained(model := peft.get_peft_model(base, lora()))
    torch.save({"state_dict": Tuned(model).state_dict()}, "theirs.ckpt")
    assert export.main(["theirs.ckpt", "merged", "--merge"]) == 1
    assert "--adapter-config" in capsys.readouterr().err
    model.peft_config["default"].save_pretrained("settings")
    assert export.main(["theirs.ckpt", "merged", "--merge", "--adapter-config", "settings"]) == 0
    torch.testing.assert_close(logits(Llama.from_pretrained("merged")), expected)
    assert len({it.stat().st_mode for it in Path("merged").iterdir()}) == 1
    assert json.loads(Path("merged/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
