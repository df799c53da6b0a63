"""safetensors files of QuantizedTensors, and FP8 model folders."""

from quantlib.checkpoint.resume import guard_load_state_dict
from quantlib.checkpoint.save_pretrained import guard_save_pretrained
from quantlib.modules.frozen.base import freeze_callbacks

freeze_callbacks.extend([guard_save_pretrained, guard_load_state_dict])
