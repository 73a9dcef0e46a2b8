"""Host-side handling of results: replay, summaries and the run record."""
