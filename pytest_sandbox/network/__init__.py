"""Network policy, and the host-side gateway that enforces it. See docs/network.md."""
