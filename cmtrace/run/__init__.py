"""One run of a command: its request, signals, child process, control socket and banner."""
