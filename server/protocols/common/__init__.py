"""What the protocols share: field types, content parts, and sending a reply."""
