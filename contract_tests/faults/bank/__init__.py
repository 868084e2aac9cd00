"""Sends money transfers from an outbox through a broker to an inbox, while processes are killed."""
