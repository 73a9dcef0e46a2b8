"""The host-side state of one sandbox: its connection, file transfer and process."""
