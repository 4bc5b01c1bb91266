"""Language models from transformers. No other package knows that library, and this one knows no model by name."""
