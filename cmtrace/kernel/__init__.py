"""Loads, attaches and reads BPF programs. Knows no protocol."""
