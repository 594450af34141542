"""PagedAttention's bookkeeping: which blocks each sequence holds, and the prefix cache. Imports no torch."""
