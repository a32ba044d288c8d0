"""Texts and chats, and their tokenizers."""
