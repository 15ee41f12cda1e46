"""The data that a `Summary` stores, and the tests and predictions that need only that data."""
