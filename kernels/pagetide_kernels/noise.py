"""The integer hash behind sampling noise, which every backend must compute identically.

A token's noise is `mix(mix(token ^ key0) + key1)` in 32 bits, where `mix` is MurmurHash3's finalizer:
    x ^= x >> 16;  x *= MIX_A;  x ^= x >> 13;  x *= MIX_B;  x ^= x >> 16
"""

MIX_A = 0x85EBCA6B
MIX_B = 0xC2B2AE35
