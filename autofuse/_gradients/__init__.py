"""From a Graph or a loop to the Graphs of its gradient. Nothing here builds or times them."""
