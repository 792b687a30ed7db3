"""The recipes for flow transformers: flow and fusion."""
