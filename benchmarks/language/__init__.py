"""LoRA on a language model in 4 bits, beside PEFT."""
