"""This host, as a program without BPF sees it: processes, cgroups, namespaces and sockets."""
