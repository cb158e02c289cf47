"""Quantized checkpoints: what their configs declare, and translating what they store."""
