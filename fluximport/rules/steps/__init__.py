"""Operations on tensors, which run forwards to import and backwards to export."""
