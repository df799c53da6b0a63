"""Train LoRA adapters on frozen FP8 weights with TRL's `DPOTrainer`. Needs trl and peft."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, ByT5Tokenizer, LlamaConfig
from trl import DPOConfig, DPOTrainer

import quantlib as ql

PREFERENCES = [{"prompt": f"Is {n} a number?", "chosen": " Yes.", "rejected": " No."} for n in range(8)]


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=384, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # Or from_pretrained.
    ql.freeze(model)  # To train all the weights, leave out this line and `peft_config`.
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        trainer = DPOTrainer(
            model,
            args=DPOConfig(folder, max_steps=6, learning_rate=1e-2, use_cpu=not torch.cuda.is_available(), **quiet),
            train_dataset=Dataset.from_list(PREFERENCES),
            processing_class=ByT5Tokenizer(),
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        print(ql.convert_trainer(trainer))
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")  # It starts at ln 2.


if __name__ == "__main__":
    main()
