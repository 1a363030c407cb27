// Matrix products of any size, on all threads.
#pragma once

#include "epilogue.h"

namespace singax {

// A matrix's rows or columns, as up to three nested axes of the array that holds it.
struct Index {
  struct Axis {
    Int size = 1, step = 0;
  };
  Axis outer, middle, inner;
  const Int* table = nullptr;  // If given, it lists the offsets, and the steps go unused.

  static Index flat(Int size, Int step) { return {{}, {}, {size, step}}; }
  Int size() const { return outer.size * middle.size * inner.size; }

  // Writes the offsets of `count` entries, starting with entry `first`.
  void offsets(Int first, Int count, Int* to) const;
};

// c = epilogue(a b). The columns of b lie `b_step` apart, and those of c are adjacent.
struct Product {
  const float* a;
  Index a_rows, a_columns;
  const float* b;
  Index b_rows;
  Int b_step;
  float* c;
  Index c_rows;
  Int columns;
  Epilogue epilogue = {};
  bool accumulate = false;  // Add to c, before the epilogue.
  bool packed = false;      // All of b is already as `pack` lays it out; b_rows and b_step go unused.
};

// The order of each sum depends on the shapes alone, and not on the number of threads.
void multiply(Team& team, const Product& product);

}  // namespace singax
