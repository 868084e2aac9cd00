"""Policy, written once for every broker and both APIs."""
