// The inner loop of every matrix product: one thread, and operands that are in cache.
#pragma once

#include "epilogue.h"

namespace singax {

// c[i, j] = sum over k of a[i, k] * b[k, j].
//
// `a` is read through two tables of offsets, so a transpose or a convolution's patches need no
// copy. `b` is read in whole vectors, so its rows must be padded to one.
struct Block {
  Int rows, columns, depth;

  const float* a;  // a[i, k] is a[a_rows[i] + a_columns[k]].
  const Int *a_rows, *a_columns;

  const float* b;  // Vector v of row k is at b + k * b_row + v * b_vector.
  Int b_row, b_vector;

  float* c;  // c[i, j] is c[c_rows[i] + j].
  const Int* c_rows;

  bool accumulate = false;  // Add to c, before the epilogue.
  Epilogue epilogue = {};

  // The rows of the next block, to fetch meanwhile: `rows + 8` offsets from `a`. It may be null.
  const Int* next_rows = nullptr;
};

// Each element is summed in the order of k, whatever the block's size.
void multiply(const Block& block);

// A number of rows that divides into whole register tiles.
constexpr Int kStrip = kRegisters == 32 ? 16 : 12;

// Copies b[k, j] = from[rows[k] + j * step] into the layout that a Block reads fastest:
// b_row = kLanes and b_vector = depth * kLanes.
void pack(const float* from, const Int* rows, Int step, Int depth, Int columns, float* to);

// 0, step, 2 * step, ...
std::vector<Int> multiples(Int count, Int step);

}  // namespace singax
