"""From tools and `tool_choice` to one grammar for the turn."""
