// A block stays on its multiprocessor, and takes one task after another: 128 columns of the result, for one part of
// the rows. Two warpgroups take turns at decoding a stage of weights and copying its inputs, and two multiply.
//
// The weights are the left operand, so each matmul gives the transpose of the result. Its width is then the number of
// rows, which an instruction can choose, and few rows cost little.
#include "kernels/cuda/coded_matmul.h"

#include "kernels/cuda/kernel.h"
#include "kernels/cuda/ring.h"
#include "kernels/cuda/scales.h"

namespace gloam::kernels::cuda {
namespace {

constexpr int kTaskColumns = CodedMatmul::kSideMultiple;
constexpr int kRun = CodedMatmul::kCodesToAScale;
constexpr int kDecoders = 2;
constexpr int kWidestInstruction = 192;  // whose operands fit the 128 registers that each thread starts with
static_assert(CodedMatmul::kRowMultiple == kCopiedRows && kTileColumns == kCopiedColumns);

struct Task {
  MemberRows rows;
  int first_column;
};

struct Stage {
  Tile<kTileColumns> weights[2];  // one for each warpgroup, as they lie in W
  Tile<CodedMatmul::kMostRows> inputs;
};

using Stages = Ring<Stage, 4>;

constexpr int64_t task_count(const CodedMatmul& problem) {
  return int64_t{problem.part_count} * (problem.width() / kTaskColumns);
}
GLOAM_DEVICE int coded_stages(const CodedMatmul& problem) { return problem.depth() / kTileColumns; }
GLOAM_DEVICE int all_stages(const CodedMatmul& problem) {
  return coded_stages(problem) + (problem.rank + kTileColumns - 1) / kTileColumns;
}

// Calls visit(task, the turn of its first stage).
template <typename Visit>
GLOAM_DEVICE void for_tasks(const CodedMatmul& problem, const Visit& visit) {
  const int across = problem.width() / kTaskColumns;
  uint32_t turn = 0;
  GLOAM_NO_UNROLL
  for (int index = block_index(); index < task_count(problem); index += problem.multiprocessors) {
    visit(Task{problem.parts[index / across], index % across * kTaskColumns}, turn);
    turn += all_stages(problem);
  }
}

// The last tile may reach into the next part, whose rows give sums that are never stored.
GLOAM_DEVICE void copy_inputs(Stage& stage, const TileMap& from, const Task& task, int column, Arrivals& arrivals) {
  const int first = shuffle(thread_in_warpgroup() / kWarp, 0) * kCopiedRows;  // known to be uniform
  if (lane_index() != 0) return;
  GLOAM_NO_UNROLL
  for (int row = first; row < task.rows.count; row += kWarpgroup / kWarp * kCopiedRows) {
    copy_tile(stage.inputs.values[row], from, task.rows.first_row + row, column, arrivals);
  }
}

// The part of an adapter's factor from `first_rank` on, which needs no decoding.
template <bool kInward>
GLOAM_DEVICE void store_factor(Stage& stage, const CodedMatmul& problem, const Task& task, int first_rank) {
  using Piece = Vector<Pair, 4>;
  constexpr int kRowsAtOnce = kWarpgroup / kTilePieces;
  const int piece = thread_index() % kTilePieces;
  const int column = piece * kPieceColumns;
  const BFloat16* factor = problem.factors + int64_t{task.rows.member} * problem.width() * problem.rank;
  const auto row_at = [&](int index) {
    return index * kRowsAtOnce % kTileColumns + thread_in_warpgroup() / kTilePieces;
  };
  Piece pieces[kTaskColumns / kRowsAtOnce] = {};
  GLOAM_UNROLL
  for (int index = 0; index < kTaskColumns / kRowsAtOnce; ++index) {
    const int rank = first_rank + (kInward ? row_at(index) : column);
    const int side = task.first_column + index / 4 * kTileColumns + (kInward ? column : row_at(index));
    if (rank < problem.rank) {
      pieces[index] = load<Piece>(factor + (kInward ? rank * problem.inner + side : side * problem.rank + rank));
    }
  }
  GLOAM_UNROLL
  for (int index = 0; index < kTaskColumns / kRowsAtOnce; ++index) {
    store(stage.weights[index / 4].piece(row_at(index), piece), pieces[index]);
  }
}

// A thread's share of a stage's weights: four runs of codes, each with its scale.
template <Code kCode, Element kScale, bool kInward>
class Share {
 public:
  GLOAM_DEVICE Share(const CodedMatmul& problem, const Task& task, int stage) {
    const int all_rows = kInward ? stage * kTileColumns : task.first_column;
    const bool is_second = all_rows >= problem.outer;
    const CodedMatmul::Stack stack = is_second ? problem.second : problem.first;
    const int first_row = all_rows - (is_second ? problem.outer : 0);
    const int first_column = kInward ? task.first_column : stage * kTileColumns;
    const int64_t member = task.rows.member;
    const uint8_t* codes = stack.codes + member * problem.outer * (problem.inner / kCodesInByte);
    const void* scales =
        static_cast<const uint8_t*>(stack.scales) + member * (problem.scale_rows * problem.scale_columns * kScaleBytes);
    GLOAM_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int across = run / 2 * kTileColumns;
      const uint32_t row = first_row + row_in_tile(run) + (kInward ? 0 : across);
      const uint32_t column = first_column + run_in_row() * kRun + (kInward ? across : 0);
      load_once(words_[run], codes + (row * problem.inner + column) / kCodesInByte);
      scales_[run] = load_scale(scales, kScale,
                                (row >> problem.row_shift) * problem.scale_columns + (column >> problem.column_shift));
    }
    if (kHasOuterScales && stack.outer_scales != nullptr) outer_scale_ = stack.outer_scales[member];
  }

  GLOAM_DEVICE void decode_into(Stage& stage, bool divides) const {
    float scales[kRuns];
    if constexpr (kHasOuterScales) {
      widen_float8(scales, scales_[0] | scales_[1] << 8U | scales_[2] << 16U | scales_[3] << 24U);
      if (divides) {
        GLOAM_UNROLL
        for (float& scale : scales) scale /= outer_scale_;
      } else {
        GLOAM_UNROLL
        for (float& scale : scales) scale *= outer_scale_;
      }
    }
    GLOAM_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const float scale = kHasOuterScales ? scales[run] : decode_scale(scales_[run], kScale);
      GLOAM_UNROLL
      for (int piece = 0; piece < 2; ++piece) {
        store(stage.weights[run / 2].piece(row_in_tile(run), 2 * run_in_row() + piece),
              decode(&words_[run][piece * kWords / 2], scale));
      }
    }
  }

  static constexpr bool kHasOuterScales = kScale == Element::kFloat8;

 private:
  static constexpr int kRuns = 4;
  static constexpr int kCodesInByte = kCode == Code::kFloat8 ? 1 : 2;
  static constexpr int kWords = kRun / kCodesInByte / 4;
  static constexpr int kScaleBytes = bytes_of(kScale);

  GLOAM_DEVICE static int row_in_tile(int run) { return thread_in_warpgroup() / 4 + run % 2 * 32; }
  GLOAM_DEVICE static int run_in_row() { return thread_index() % 4; }

  // The low halves of four bytes, as FP8 codes of their value over `kUnit`. Codes 0 to 15 of FP8 are evenly spaced.
  static constexpr float kUnit = kCode == Code::kFloat4 ? 0x1p6F : 0x1p9F;
  GLOAM_DEVICE static uint32_t as_float8(uint32_t nibbles) {
    if constexpr (kCode == Code::kInteger4) return nibbles & 0x0F0F0F0FU;
    return (nibbles << 2U & 0x1C1C1C1CU) | (nibbles << 4U & 0x80808080U);
  }

  // Eight weights.
  GLOAM_DEVICE static Vector<Pair, 4> decode(const uint32_t* words, float scale) {
    float one[4];
    float other[4];
    if constexpr (kCode == Code::kFloat8) {
      widen_float8(one, words[0]);
      widen_float8(other, words[1]);
      return {{pack(one[0] * scale, one[1] * scale), pack(one[2] * scale, one[3] * scale),
               pack(other[0] * scale, other[1] * scale), pack(other[2] * scale, other[3] * scale)}};
    } else {
      widen_float8(one, as_float8(words[0]));
      widen_float8(other, as_float8(words[0] >> 4U));
      const float offset = kCode == Code::kInteger4 ? -8 * scale : 0;
      const auto pair = [&](int byte) {
        return pack(fmaf(one[byte], kUnit * scale, offset), fmaf(other[byte], kUnit * scale, offset));
      };
      return {{pair(0), pair(1), pair(2), pair(3)}};
    }
  }

  uint32_t words_[kRuns][kWords];
  uint32_t scales_[kRuns];
  float outer_scale_ = 1;
};

// A warpgroup's sums for `kRows` of a task's rows, from `kFirstRow` on: as many as one instruction takes.
template <bool kInward, int kFirstRow, int kRows>
struct RowSums {
  Sums<kRows> sums{};

  GLOAM_DEVICE void add(const Stage& stage, int warpgroup, int step) {
    const auto* inputs = reinterpret_cast<const Tile<kRows>*>(stage.inputs.values[kFirstRow]);
    if constexpr (kInward) {
      multiply_by_rows(sums, TransposedRowsOf<kTileColumns>{stage.weights[warpgroup], step}, inputs, step, true);
    } else {
      multiply_by_rows(sums, ColumnsOf{&stage.weights[warpgroup], step}, inputs, step, true);
    }
  }

  GLOAM_DEVICE void store(const RowsOf<BFloat16>& out, const Task& task, int warpgroup) const {
    // All exchanges come first, so that none waits for the branch around a store.
    Vector<Pair, 2> fours[kRows / 8];
    GLOAM_UNROLL
    for (int group = 0; group < kRows / 8; ++group) {
      const float (&values)[4] = sums.values[group];
      fours[group] =
          trade_pairs(transpose_matrix(pack(values[0], values[1])), transpose_matrix(pack(values[2], values[3])));
    }
    const int own_row = kFirstRow + lane_index() / 4;
    const int rows = task.rows.count - own_row;
    BFloat16* to = row_of(out, task.rows.first_row + own_row) + task.first_column + warpgroup * kTileColumns +
                   first_row_of_warp() + traded_column();
    GLOAM_UNROLL
    for (int group = 0; group < kRows / 8; ++group, to += 8 * out.stride) {
      const bool is_full = 8 * group < kRows - CodedMatmul::kRowMultiple;  // or a narrower instruction would do
      if (is_full || 8 * group < rows) cuda::store(to, fours[group]);
    }
  }
};

template <typename... Parts>
GLOAM_DEVICE void multiply(const CodedMatmul& problem, const Task& task, uint32_t turn, int warpgroup, Stages& stages,
                           Parts... parts) {
  const int count = all_stages(problem);
  GLOAM_NO_UNROLL
  for (int index = 0; index < count; ++index) {
    const Stage& stage = stages.take(turn + index);
    begin_matmuls(parts.sums...);
    GLOAM_UNROLL
    for (int step = 0; step < kTileSteps; ++step) (parts.add(stage, warpgroup, step), ...);
    end_matmuls();
    await_matmuls<1>();
    if (index > 0) stages.release(turn + index - 1);
  }
  await_matmuls(parts.sums...);
  stages.release(turn + count - 1);
  (parts.store(problem.out, task, warpgroup), ...);
}

// With the narrowest instructions that have room for the task's rows.
template <bool kInward, int kRows = CodedMatmul::kMostRows>
GLOAM_DEVICE void take_task(const CodedMatmul& problem, const Task& task, uint32_t turn, int warpgroup,
                            Stages& stages) {
  if constexpr (constexpr int kFewer = kRows - CodedMatmul::kRowMultiple; kFewer > 0) {
    if (task.rows.count <= kFewer) return take_task<kInward, kFewer>(problem, task, turn, warpgroup, stages);
  }
  if constexpr (kRows <= kWidestInstruction) {
    multiply(problem, task, turn, warpgroup, stages, RowSums<kInward, 0, kRows>{});
  } else {
    constexpr int kFirst = kRows / 64 * 32;
    multiply(problem, task, turn, warpgroup, stages, RowSums<kInward, 0, kFirst>{},
             RowSums<kInward, kFirst, kRows - kFirst>{});
  }
}

template <Code kCode, Element kScale, bool kInward>
struct CodedKernel {
  using Problem = CodedMatmul;
  using Shared = Stages;
  using OwnShare = Share<kCode, kScale, kInward>;
  static constexpr int kThreads = (2 + kDecoders) * kWarpgroup;

  static bool fits(const Problem& problem, const Card& card) {
    return card.capability == 90 && problem.code == kCode && problem.scale_element == kScale &&
           problem.inward == kInward && (OwnShare::kHasOuterScales || problem.first.outer_scales == nullptr);
  }
  static int64_t blocks(const Problem& problem) {
    return task_count(problem) < problem.multiprocessors ? task_count(problem) : problem.multiprocessors;
  }

  static Problem completed(const Problem& posed) {
    Problem problem = posed;
    problem.x_map = map_tiles(problem.x, problem.rows, problem.depth());
    if (problem.rank > 0) problem.low_rank_map = map_tiles(problem.low_rank, problem.rows, problem.rank);
    return problem;
  }

  GLOAM_DEVICE static void run(const Problem& problem, Stages& shared) {
    if constexpr (compiles_here(true)) {
      Stages& stages = with_held_address(shared);
      stages.open(Filling::kStores);
      sync_block();
      if (const int warpgroup = warpgroup_index(); warpgroup < 2) {
        take_registers<184>();
        for_tasks(problem,
                  [&](const Task& task, uint32_t turn) { take_task<kInward>(problem, task, turn, warpgroup, stages); });
      } else {
        give_up_registers<72>();
        for_tasks(problem, [&](const Task& task, uint32_t turn) { fill(problem, task, turn, warpgroup, stages); });
      }
    }
  }

  // The turns that have the warpgroup's parity. A stage's codes are asked for before the stage ahead of it is decoded,
  // into two sets of registers in turn: to move them from one to the other would be to wait for them.
  GLOAM_DEVICE static void fill(const Problem& problem, const Task& task, uint32_t turn, int warpgroup,
                                Stages& stages) {
    const int coded = coded_stages(problem);
    int index = static_cast<int>((turn + warpgroup) % kDecoders);
    const auto hand_over = [&](const OwnShare& share) {
      Stage& stage = stages.claim(turn + index);
      copy_inputs(stage, problem.x_map, task, index * kTileColumns, stages.filling(turn + index));
      share.decode_into(stage, problem.divides);
      stages.end_stores(turn + index);
      index += kDecoders;
    };
    const auto next = [&] { return OwnShare(problem, task, smaller(index + kDecoders, coded - 1)); };
    OwnShare one(problem, task, index);
    GLOAM_NO_UNROLL
    while (index < coded) {
      const OwnShare other = next();
      hand_over(one);
      if (index >= coded) break;
      one = next();
      hand_over(other);
    }
    GLOAM_NO_UNROLL
    for (; index < all_stages(problem); index += kDecoders) {
      Stage& stage = stages.claim(turn + index);
      const int first_rank = (index - coded) * kTileColumns;
      copy_inputs(stage, problem.low_rank_map, task, first_rank, stages.filling(turn + index));
      store_factor<kInward>(stage, problem, task, first_rank);
      stages.end_stores(turn + index);
    }
  }
};

template <Code kCode, Element kScale>
struct BothDirections {
  Registration<CodedKernel<kCode, kScale, false>> outward;
  Registration<CodedKernel<kCode, kScale, true>> inward;
};

const BothDirections<Code::kFloat8, Element::kFloat32> kFp8;
const BothDirections<Code::kFloat4, Element::kFloat8> kNvfp4;
const BothDirections<Code::kFloat4, Element::kExponent> kMxfp4;
const BothDirections<Code::kInteger4, Element::kBFloat16> kInt4;

}  // namespace
}  // namespace gloam::kernels::cuda
