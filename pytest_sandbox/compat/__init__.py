"""Access to pytest's private APIs, and special handling of third-party plugins."""
