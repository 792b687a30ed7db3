"""The `image` kind: flow transformers from diffusers, and the predictor that stands in for most of their steps."""
