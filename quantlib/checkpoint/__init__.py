"""safetensors files of QuantizedTensors, and FP8 model folders."""
