"""The receive path. `runner.py` builds the pipeline, and `stage_list.py` orders its stages."""
