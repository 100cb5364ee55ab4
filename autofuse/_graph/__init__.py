"""The Graph (graph.py), with its analyses, rewrites, interpreters and JSON form."""
