"""How each kind of model is loaded, asked, written and compared."""
