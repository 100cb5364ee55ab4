"""Times matrix products and networks through autofuse, beside hand-picked torch options."""
