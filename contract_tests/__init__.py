"""The contract tests that every adapter must pass, and the brokers to run them on."""
