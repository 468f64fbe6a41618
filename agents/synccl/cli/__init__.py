"""The `synccl` command."""
