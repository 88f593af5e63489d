"""The engine as ordinary Python over tensors, for a field that is written in PyTorch."""
