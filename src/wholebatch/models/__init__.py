"""Loading, running and saving language models, encoders and image-text towers."""
