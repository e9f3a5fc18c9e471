"""Text as tokens: for encoders, and as chats for language models."""
