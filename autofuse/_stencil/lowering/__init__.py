"""From ATen nodes to fields: each value as an expression of its index."""
