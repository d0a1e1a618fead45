"""What lies behind FlashInfer's import paths."""
