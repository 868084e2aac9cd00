"""The send path: encoding, batching, deadlines and the `send_nowait` buffer."""
