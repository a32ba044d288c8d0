"""Language models as the Hugging Face hub and transformers keep them."""
