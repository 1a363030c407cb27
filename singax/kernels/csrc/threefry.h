// JAX's default random bits: Threefry-2x32 with 20 rounds, as `jax_threefry_partitionable` uses it.
#pragma once

#include "core/simd.h"

namespace singax {

// Elements `first` onwards of jax.random.bits(key, shape), in row-major order, where `key` is the
// two words of jax.random.key_data. The array must have fewer than 2^32 elements. Each round waits
// for the last, so it takes several vectors at once to keep the processor busy.
template <int Count>
INLINE inline void threefry_bits(const std::uint32_t* key, std::uint32_t first,
                                 Words (&bits)[Count]) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const std::uint32_t keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  const Words lane = Words(numbers(0));
  Words a[Count], b[Count];
  UNROLL for (int v = 0; v < Count; ++v) {
    a[v] = Words{} + keys[0];
    b[v] = lane + (first + v * kLanes + keys[1]);
  }
  UNROLL for (int block = 1; block <= 5; ++block) {
    UNROLL for (int by : kRotations[(block - 1) % 2])
      UNROLL for (int v = 0; v < Count; ++v) {
        a[v] += b[v];
        b[v] = (b[v] << by | b[v] >> (32 - by)) ^ a[v];
      }
    UNROLL for (int v = 0; v < Count; ++v) {
      a[v] += keys[block % 3];
      b[v] += keys[(block + 1) % 3] + block;
    }
  }
  UNROLL for (int v = 0; v < Count; ++v) bits[v] = a[v] ^ b[v];
}

}  // namespace singax
