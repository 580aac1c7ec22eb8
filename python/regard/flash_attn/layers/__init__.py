"""Of FlashAttention-2's layers, the one that libraries use around attention."""
