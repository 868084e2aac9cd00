"""The types and base classes that `mqkit.adapter` exports."""
