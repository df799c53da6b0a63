"""Export a model in FP8, load it back without its 16-bit weights, and compare the two.

python docs/examples/export.py                               a tiny Llama with random weights
python docs/examples/export.py HuggingFaceTB/SmolLM2-135M    any causal language model, or its folder
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import quantlib as ql

TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]  # the start of Python's manual


def main(name: str | None = None, output: str | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9) else "cpu"
    if name is None:
        config = LlamaConfig(
            vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
        )
        model, tokenizer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), None
    else:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    model.to(device).eval()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(output or scratch)
        ql.save_fp8(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))

        with init_empty_weights():
            loaded = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        ql.load_fp8(loaded, folder, device=device)
        loaded.eval()

    ids = list(TEXT.encode())[:384] if tokenizer is None else tokenizer(TEXT, verbose=False).input_ids[:6144]
    batches = torch.tensor(ids, device=device).view(6, 1, -1)
    with torch.no_grad():
        before, after = (sum(each(row, labels=row).loss.item() for row in batches) / 6 for each in (model, loaded))
    print(f"original  {sum(p.nbytes for p in model.parameters()) / 1e6:9,.1f} MB  loss {before:.4f}")
    print(f"FP8       {size / 1e6:9,.1f} MB  loss {after:.4f}  {after / before - 1:+.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", help="a Hugging Face model, or its folder")
    parser.add_argument("--output", metavar="FOLDER", help="keep the export here")
    main(**vars(parser.parse_args()))
