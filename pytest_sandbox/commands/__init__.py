"""One module per `pytest-sandbox` command, each with `configure(parser)` and `main(options)`."""
