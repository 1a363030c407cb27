"""Text as token ids: tokenizers of the ``tokenizers`` library, and chat templates."""
