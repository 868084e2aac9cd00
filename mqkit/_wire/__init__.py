"""The stored formats: the envelope, payloads, the metadata header, results and resource names."""
