"""Token ids, a constraint and sampling settings in; token ids out."""
