"""Fine-tune a small Llama in FP8 with TRL's `SFTTrainer`. Needs trl."""

import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, ByT5Tokenizer, LlamaConfig
from trl import SFTConfig, SFTTrainer

import quantlib as ql


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=384, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config)  # Or from_pretrained.
    data = Dataset.from_list([{"text": f"{n} is followed by {n + 1}."} for n in range(8)])
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        arguments = SFTConfig(folder, max_steps=6, learning_rate=3e-3, use_cpu=not torch.cuda.is_available(), **quiet)
        trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=ByT5Tokenizer())
        print(ql.convert_trainer(trainer))
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
