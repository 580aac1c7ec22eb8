"""TransformerEngine's attention, under its own names."""
