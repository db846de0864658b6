"""Keeping a run on disk, so that the same call resumes it."""
