"""What users describe: equations, PyTorch fields, and sampled functions of time."""
