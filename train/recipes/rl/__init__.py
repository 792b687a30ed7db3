"""The recipe for reinforcement learning: its rewards, its objective and its prefix schedule."""
