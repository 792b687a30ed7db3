"""What a reply holds beside plain text: calls of tools, thoughts, and JSON that fits a schema."""
