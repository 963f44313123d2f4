"""Loads, attaches and reads BPF programs. It knows no protocol and no filter."""
