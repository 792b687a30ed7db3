"""The decisions about submissions, as pure functions with no clock, database or cluster."""
