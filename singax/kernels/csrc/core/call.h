// What a kernel is given. The Python side has checked the shapes.
#pragma once

#include <vector>

#include "team.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace singax {

// A dense, row-major array. An absent operand is an empty one, and its data is null.
struct Array {
  float* data;
  const Int* shape;
  Int rank, size;

  Int channels() const { return shape[rank - 1]; }
  Int rows() const { return size / channels(); }
};

struct Call {
  struct Attributes;  // XLA's, which only ffi.cc knows.

  std::vector<Array> inputs, outputs;
  const Attributes& attributes;
  Team& team;

  Int integer(const char* name) const;
  double real(const char* name) const;
  const Int* integers(const char* name) const;
};

// Runs `kernel` on the operands, results and attributes in XLA's call frame.
XLA_FFI_Error* handle(void (*kernel)(const Call&), XLA_FFI_CallFrame* frame);

#define EXPORT extern "C" __attribute__((visibility("default")))

// KERNEL(name) { ... } defines a function of `call`, which Python finds as singax_name.
#define KERNEL(name)                                              \
  static void name(const Call& call);                             \
  EXPORT XLA_FFI_Error* singax_##name(XLA_FFI_CallFrame* frame) { \
    return handle(name, frame);                                   \
  }                                                               \
  static void name(const Call& call)

}  // namespace singax
