"""The data model and formatting of the side effects of tests."""
