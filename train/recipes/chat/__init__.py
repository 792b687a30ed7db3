"""The recipes that learn from written conversations: sft, dpo and reward."""
