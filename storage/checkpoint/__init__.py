"""The checkpoint format: tensors in safetensors files, and a manifest."""
