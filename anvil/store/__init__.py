"""Runs, replies, transcripts and labels, in one SQLite file."""
