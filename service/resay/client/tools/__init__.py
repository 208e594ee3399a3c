"""The Toolbox, which runs each of a model's tool calls once."""
