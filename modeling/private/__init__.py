"""Every use of a private API of transformers or PEFT, with one file for each library."""
