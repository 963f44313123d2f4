"""The names of containers and pods, from the files of their runtimes. No daemon is asked."""
