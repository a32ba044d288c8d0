"""GPT-2 and Llama models as the Hugging Face hub and transformers keep them."""
