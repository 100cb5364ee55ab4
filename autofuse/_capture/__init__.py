"""From a Python call to a Graph, and the guards under which that Graph holds."""
