"""The steps between the receiver and the dispatcher. `runner.py` lists them in order."""
