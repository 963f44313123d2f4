"""What every layer speaks of: batches, options, filters, and values as users type and read them."""
