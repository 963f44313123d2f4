"""Writing and reading recordings. docs/recording.md describes the format."""
