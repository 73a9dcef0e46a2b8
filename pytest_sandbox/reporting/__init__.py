"""Terminal summaries and report files."""
