"""Identifies the message that crashes its worker process."""
