"""The protocol between the host and a sandbox: framing and message types."""
