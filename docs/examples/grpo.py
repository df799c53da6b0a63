"""Teach a small Llama to write letters in FP8 with TRL's `GRPOTrainer`. Needs trl."""

import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, ByT5Tokenizer, LlamaConfig
from trl import GRPOConfig, GRPOTrainer

import quantlib as ql


def letters(completions: list[str], **_: object) -> list[float]:
    return [float(sum(map(str.isalpha, text))) for text in completions]


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # Stands in for a published model.
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        sampling = {"per_device_train_batch_size": 16, "max_completion_length": 4, "temperature": 0.9, "beta": 0.01}
        device = {"use_cpu": not torch.cuda.is_available()}
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(folder),
            letters,
            GRPOConfig(folder, max_steps=8, learning_rate=1e-2, **sampling, **device, **quiet),
            train_dataset=Dataset.from_list([{"prompt": f"{n}:"} for n in range(8)]),
            processing_class=ByT5Tokenizer(extra_ids=0),
        )
        print(ql.convert_trainer(trainer))  # The reference model that TRL has loaded is converted too.
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"The reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}.")


if __name__ == "__main__":
    main()
