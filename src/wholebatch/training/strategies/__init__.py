"""A model on its devices with its optimizer, under each engine."""
