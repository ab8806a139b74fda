"""GRPO on a QLoRA adapter."""
