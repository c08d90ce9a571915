"""The ways of putting a question to the model. Each owns its prompt and its scores."""
