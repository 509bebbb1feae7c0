"""The loops that drive one step over a client's batches, and what feeds them."""
