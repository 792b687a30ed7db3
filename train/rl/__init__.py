"""Reinforcement learning: rewards, the objective and the prefix schedule."""
