"""Submissions, their history and their stored artifacts."""
