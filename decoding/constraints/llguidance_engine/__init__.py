"""The default mask engine: llguidance, which builds each mask on demand."""
