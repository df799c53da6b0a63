"""What a Hugging Face config says of FP8 weights, in the form of DeepSeek-V3 and Qwen3."""

from typing import Any

from quantlib.formats import TILE


def quantization_config(left: list[str]) -> dict[str, Any]:
    """`left` names the linear layers that are not FP8. Readers differ in which of the two lists they use."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(TILE),
        "ignored_layers": list(left),
        "modules_to_not_convert": list(left),
    }
