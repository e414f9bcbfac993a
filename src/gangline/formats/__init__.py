"""Outside documents to model values, and back."""
