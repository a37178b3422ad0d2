"""JSON Schemas to grammars, grammars to token masks, and the final check."""
