"""`why`: from events and open sockets to a short list of what is wrong."""
