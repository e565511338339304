"""The device, the other ranks, and signals that concern all of them."""
