"""A container has no network of its own. The host relays the traffic that is allowed."""
