"""One module for each library. Each is imported only in that library's environment."""
