"""The Graph, its operators and its serialised form."""
