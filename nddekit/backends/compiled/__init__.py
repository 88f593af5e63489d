"""The engine as machine code. It takes the model by its address, so it compiles once for all."""
