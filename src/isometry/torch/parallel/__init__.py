"""Support for models that `torch.compile`, DDP or FSDP2 wraps. `wrappers` is the entry point."""
