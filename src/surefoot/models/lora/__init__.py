"""Adds, runs, reads and writes LoRA adapters, through PEFT."""
