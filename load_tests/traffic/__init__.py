"""How each kind of model is loaded with requests, and how its replies are checked."""
