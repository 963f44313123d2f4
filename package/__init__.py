"""Builds what `scripts/package` writes to dist/."""
