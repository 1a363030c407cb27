#include "matmul.h"

#include "block.h"

namespace singax {
namespace {

// A task packs kDepth by kColumns of b, which stay in L2, and takes strips of a across them.
// Processors with AVX-512 have twice as much L2, or more.
constexpr Int kRows = kLanes == 16 ? 768 : 384, kColumns = kRows / 2, kDepth = 256;
// Fewer multiplications than this are not worth another thread.
constexpr Int kWorkPerTask = 1 << 18;

void multiply_ranges(const Product& p, Range rows, Range columns, Range depth, float* packed) {
  Int a_rows[kRows + kStrip + 8] = {};  // With room for the last strip's `next_rows`.
  Int c_rows[kRows], a_columns[kDepth], b_rows[kDepth];
  p.a_rows.offsets(rows.first, rows.count, a_rows);
  p.c_rows.offsets(rows.first, rows.count, c_rows);
  const Int passes = std::max<Int>(1, ceil_div(depth.count, kDepth));
  for (Int pass = 0; pass < passes; ++pass) {
    const auto [first, count] = share(depth.count, 4, passes, pass);
    p.a_columns.offsets(depth.first + first, count, a_columns);
    const float* b = packed;
    const Int b_vector = (p.packed ? p.a_columns.size() : count) * kLanes;
    if (p.packed) {
      b = p.b + columns.first / kLanes * b_vector + (depth.first + first) * kLanes;
    } else {
      p.b_rows.offsets(depth.first + first, count, b_rows);
      pack(p.b + columns.first * p.b_step, b_rows, p.b_step, count, columns.count, packed);
    }
    const Epilogue epilogue = pass == passes - 1 ? p.epilogue.from(columns.first) : Epilogue{};
    for (Int row = 0; row < rows.count; row += kStrip)
      multiply({std::min(kStrip, rows.count - row), columns.count, count, p.a, a_rows + row,
                a_columns, b, kLanes, b_vector, p.c + columns.first, c_rows + row,
                p.accumulate || pass > 0, epilogue, a_rows + row + kStrip});
  }
}

// Computes `parts` products, each over its share of the depth and into c + part * c_part.
void multiply_parts(Team& team, const Product& p, Int parts, Int c_part) {
  constexpr Int kPanel = kRegisters == 32 ? 3 * kLanes : 2 * kLanes;
  const Int rows = p.a_rows.size(), depth = p.a_columns.size();
  const Int wanted = std::min<Int>(4 * team.size(), rows * p.columns * depth / kWorkPerTask);
  Int down = ceil_div(rows, kRows), across = ceil_div(p.columns, kColumns);
  // Each split of the rows packs b once more, so the columns are split first.
  while (down * across * parts < wanted && p.columns >= (across + 1) * 2 * kPanel) ++across;
  while (down * across * parts < wanted && rows >= (down + 1) * 4 * kStrip) ++down;
  // A last round of few tasks would leave threads idle.
  const auto uneven = [&](Int tasks) { return tasks % team.size() && tasks < 8 * team.size(); };
  while (wanted > 1 && uneven(down * across * parts) && rows >= (down + 1) * 8 * kStrip) ++down;

  const Scratch packed(std::min(depth, kDepth) * std::min(round_up(p.columns, kLanes), kColumns),
                       team.size());
  team.run(parts * down * across, [&](Int task, int member) {
    const Int part = task / (down * across);
    Product own = p;
    own.c += part * c_part;
    multiply_ranges(own, share(rows, kStrip, down, task / across % down),
                    share(p.columns, kPanel, across, task % across), share(depth, 4, parts, part),
                    packed.local(member));
  });
}

// The rows of an array, without those where `needed`, a bool for each or null, is false.
Index rows_of(const Array& array, const float* needed, std::vector<Int>& table) {
  if (!needed) return Index::flat(array.rows(), array.channels());
  for (Int row = 0, rows = array.rows(); row < rows; ++row)
    if (reinterpret_cast<const bool*>(needed)[row]) table.push_back(row * array.channels());
  return {{}, {}, {Int(table.size()), 0}, table.data()};
}

void clear_other_rows(Team& team, const Array& array, const float* needed) {
  if (!needed || !array.data) return;
  team.split(array.rows(), array.channels(), [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row)
      if (!reinterpret_cast<const bool*>(needed)[row])
        std::fill_n(array.data + row * array.channels(), array.channels(), 0.f);
  });
}

}  // namespace

void Index::offsets(Int first, Int count, Int* to) const {
  if (table) return void(std::copy_n(table + first, count, to));
  for (const Int end = first + count; first < end;) {
    const Int line = first / inner.size, at = first % inner.size;
    const Int base = line / middle.size * outer.step + line % middle.size * middle.step;
    const Int run = std::min(inner.size - at, end - first), step = inner.step;
    for (Int i = 0, offset = base + at * step; i < run; ++i, offset += step) *to++ = offset;
    first += run;
  }
}

void multiply(Team& team, const Product& p) {
  // A weight gradient has few elements and long sums, so the sums are what threads share.
  const Int rows = p.a_rows.size(), size = round_up(rows * p.columns, 16);
  if (size == 0) return;
  const Int parts = std::min<Int>({p.a_columns.size() / (4 * kDepth), (1 << 18) / size, 32});
  if (parts < 2) return multiply_parts(team, p, 1, 0);

  const Scratch sums(size, parts);
  Product partial = p;
  partial.c = sums.data(), partial.c_rows = Index::flat(rows, p.columns), partial.epilogue = {};
  partial.accumulate = false;
  multiply_parts(team, partial, parts, size);
  sums.sum(team, parts);
  std::vector<Int> c_rows(rows);
  p.c_rows.offsets(0, rows, c_rows.data());
  for (Int row = 0; row < rows; ++row)
    each_vector(p.columns, [&](Int j, int lanes) INLINE {
      Vec sum = load(sums.data() + row * p.columns + j, lanes);
      if (p.accumulate) sum += load(p.c + c_rows[row] + j, lanes);
      store(p.c + c_rows[row] + j, p.epilogue.begin(sum, j, c_rows[row] + j, lanes), lanes);
    });
  if (!p.epilogue.simple()) p.epilogue.activate(p.c, c_rows.data(), rows, p.columns);
}

// (a, b, bias, residual, gate, needed) -> (epilogue(a b), the activation's input if it is wanted)
//
// Leading axes count as rows. Either factor may be transposed, and b may come from `pack_matrix`.
// The rows of a that are not `needed` give zeros, or if a is transposed are left out of the sums.
KERNEL(matmul) {
  const Array &a = call.inputs[0], &b = call.inputs[1], &c = call.outputs[0];
  const float* const needed = call.inputs[5].data;
  const bool transposed = call.integer("transpose_a");
  std::vector<Int> tables[3];
  Index a_rows = rows_of(a, needed, tables[0]), a_columns = Index::flat(a.channels(), 1);
  Index b_rows = rows_of(b, transposed ? needed : nullptr, tables[1]);
  Index b_columns = Index::flat(b.channels(), 1);
  const Index c_rows = rows_of(c, transposed ? nullptr : needed, tables[2]);
  if (transposed)
    std::swap(a_rows, a_columns);
  else
    for (const Array& result : call.outputs) clear_other_rows(call.team, result, needed);
  if (call.integer("transpose_b")) std::swap(b_rows, b_columns);
  multiply(call.team, {a.data, a_rows, a_columns, b.data, b_rows, b_columns.inner.step, c.data,
                       c_rows, c.channels(),
                       {call.inputs[2].data, call.inputs[3].data, activation_of(call),
                        call.outputs[1].data, call.inputs[4].data},
                       false, call.integer("packed") != 0});
}

// b -> [vectors, depth, lanes]: all of b, or of its transpose, as `pack` lays it out.
KERNEL(pack_matrix) {
  const Array &b = call.inputs[0], &packed = call.outputs[0];
  const bool transposed = call.integer("transpose");
  const Int depth = packed.shape[1], columns = b.size / depth, step = transposed ? depth : 1;
  const std::vector<Int> rows = multiples(depth, transposed ? 1 : columns);
  call.team.run(ceil_div(columns, kColumns), [&](Int task, int) {
    const Int first = task * kColumns;
    pack(b.data + first * step, rows.data(), step, depth, std::min(kColumns, columns - first),
         packed.data + first * depth);
  });
}

}  // namespace singax
