"""The ways to show events. A view knows events only: not the kernel, and not a protocol."""
