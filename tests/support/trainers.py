"""Trainers of transformers and TRL around a tiny model, with data that needs no download."""

import pytest
import torch

from tests.support.hugging_face import build, transformers

trl, datasets, peft = (pytest.importorskip(name) for name in ("trl", "datasets", "peft"))

WORDS = ["<pad>", "<eos>", *map(str, range(97))]
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 128}


def case(*values, id, fast=False):
    return pytest.param(*values, id=id, marks=() if fast else pytest.mark.long)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def published(folder, kind="llama", seed=0, dtype=torch.float32, **options):
    """A model that has a folder, from which TRL loads its reference. Its logits are far from uniform."""
    torch.manual_seed(seed)
    build(kind, **SIZES | {"initializer_range": 0.15} | options).to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def _text(start, length, step=1):
    return "".join(f" {(start + step * index) % 97}" for index in range(length))


def rows(name):
    prompts = [{"prompt": _text(7 * row, 3 + row % 2)} for row in range(4)]
    if name == "Trainer":
        return [dict.fromkeys(("input_ids", "labels"), torch.arange(9) * (row + 1)) for row in range(4)]
    good, bad = ([_text(9 * row, 14 + row, step) for row in range(4)] for step in (1, 5))
    extra = {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}, "GRPO": {}}[name]
    return datasets.Dataset.from_list([row | {key: extra[key][i] for key in extra} for i, row in enumerate(prompts)])


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def make_trainer(name, model, folder, lora=None, given=None, **arguments):
    """One step on four rows. `lora` has options of `LoraConfig`, and `given` more arguments of the trainer."""
    defaults = {"max_steps": 1, "per_device_train_batch_size": 4, "logging_steps": 1, "bf16": False}
    defaults |= {"use_cpu": model.device.type == "cpu", "save_strategy": "no", "report_to": "none"}
    defaults |= {"disable_tqdm": True, "optim": "sgd", "learning_rate": 0.01, "output_dir": str(folder / "run")}
    given = {"train_dataset": rows(name), "eval_dataset": rows(name), **(given or {})}
    adapters = None if lora is None else peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora)
    torch.manual_seed(0)
    if name == "Trainer":
        model = model if adapters is None else peft.get_peft_model(model, adapters)
        return transformers.Trainer(model, transformers.TrainingArguments(**defaults | arguments), **given)
    if name == "GRPO":
        defaults |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        given["reward_funcs"] = _reward
    config = getattr(trl, f"{name}Config")(**defaults | arguments)
    return getattr(trl, f"{name}Trainer")(
        model, args=config, processing_class=tokenizer(), peft_config=adapters, **given
    )


def first_log(trainer):
    """Train, and give the first step's loss and metrics."""
    trainer.train()
    return {name: value for name, value in trainer.state.log_history[0].items() if "time" not in name}
