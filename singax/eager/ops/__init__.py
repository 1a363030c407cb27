"""Operations on eager tensors."""
