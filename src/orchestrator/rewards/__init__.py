"""Graders, the worker processes that run them, and the rubric that weighs their scores."""
