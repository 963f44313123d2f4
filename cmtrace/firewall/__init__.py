"""Which rule dropped a packet, worked out from the ruleset. It only ever reads."""
