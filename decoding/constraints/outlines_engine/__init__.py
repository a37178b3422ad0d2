"""The second mask engine: Outlines, which indexes every token in every state before the first is picked."""
