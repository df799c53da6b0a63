"""Train a small Llama in FP8 with Hugging Face's `Trainer`. Needs transformers and accelerate."""

import tempfile

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import quantlib as ql

VOCABULARY = 64


def counting_dataset() -> list[dict[str, Tensor]]:
    """Stands in for tokenized text: each sequence counts up from another token."""
    sequences = (torch.arange(VOCABULARY)[:, None] + torch.arange(16)) % VOCABULARY
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    model = AutoModelForCausalLM.from_config(config)  # Or from_pretrained.

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=20,
            per_device_train_batch_size=8,
            learning_rate=3e-3,
            bf16=True,  # The precision of everything that is not FP8.
            use_cpu=not torch.cuda.is_available(),  # A CPU emulates FP8.
            logging_steps=5,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=counting_dataset())
        print(ql.convert_trainer(trainer))
        trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
