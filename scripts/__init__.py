"""Setting up, linting and the demo."""
