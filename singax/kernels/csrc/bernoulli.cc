// Dropout's masks.
#include <cmath>
#include <cstring>

#include "core/call.h"
#include "threefry.h"

namespace singax {

// (the key data of each row) -> for each row, the booleans of jax.random.bernoulli(key, p)
KERNEL(bernoulli) {
  constexpr int kVectors = 4, kStep = kVectors * kLanes, kPiece = 4096;
  const auto* const keys = reinterpret_cast<const std::uint32_t*>(call.inputs[0].data);
  auto* const out = reinterpret_cast<std::uint8_t*>(call.outputs[0].data);
  const Int size = call.outputs[0].channels(), pieces = ceil_div(size, kPiece);
  // JAX makes a number in [0, 1) of a word's upper 23 bits, and compares that with p.
  const std::int32_t limit = std::ceil(float(call.real("p")) * 0x1p23f);
  call.team.split(call.outputs[0].rows() * pieces, size / pieces, [=](Int begin, Int end) {
    for (Int piece = begin; piece < end; ++piece) {
      const Int row = piece / pieces, first = piece % pieces * kPiece;
      const Int count = std::min<Int>(kPiece, size - first);
      Words bits[kPiece / kStep][kVectors];
      for (Int i = 0; i < count; i += kStep)
        threefry_bits(keys + 2 * row, first + i, bits[i / kStep]);
      std::uint8_t* const to = out + row * size + first;
      for (Int i = 0; i < count; ++i) {
        std::uint32_t word;
        std::memcpy(&word, reinterpret_cast<const char*>(bits) + 4 * i, 4);
        to[i] = std::int32_t(word >> 9) < limit;
      }
    }
  });
}

}  // namespace singax
