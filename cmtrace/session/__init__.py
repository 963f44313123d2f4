"""One live trace: its maps, kernel filters and owners, and what a protocol must offer it."""
