"""The one Ray Train loop, with its checkpoints, receipts, probe and audit."""
