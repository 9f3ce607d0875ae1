// The gradients of a chunk's queries, keys, decays and betas. A block takes one head of one chunk, and each of its
// warps 16 channels of all tokens. With Z the gradient of the writes, it first sums over the value columns:
//
//   dQ = dout S'    dK = -b Z S'    dW = b E dS'    dP = dout E' b    dA = -b Z E' b    db = the diagonal of Z E'
//
// Then it takes those back through the decays. Every pair has a writer, which is a key or the old state, and a reader,
// which is a query, a key or the new state. A token's log decay gets the pairs that span it: those whose reader is not
// before it, less those whose writer is not either. Both sides use the same rounded operands, so that they cancel to
// float32's precision however small the rest is.
#include "kernels/cuda/kda/decays.h"
#include "kernels/cuda/kernel.h"

namespace gloam::kernels::cuda::kda {
namespace {

struct GradientsKernel {
  using Problem = Gradients;
  static constexpr int kThreads = kKeyTiles * kWarp;
  static constexpr int kStepTiles = 2;  // of value columns
  static constexpr int kStepColumns = kStepTiles * kTile;
  static_assert(kKeyTiles == 2 * kTokenTiles, "each warp also takes one row of tiles, of dP or of dA");

  struct Step {
    SharedRows<kStepColumns> out_gradient;
    SharedRows<kStepColumns> write_gradients;
    SharedRows<kStepColumns> errors;
  };
  struct Shared {
    Step steps[2];
    SharedRows<kKeyWidth> queries;
    SharedRows<kKeyWidth> keys;
    SharedRows<kChunkTokens> to_query_pairs;  // dP
    SharedRows<kChunkTokens> to_key_pairs;    // dA
    float betas[kChunkTokens];
  };

  struct Place {
    int index;
    Chunk chunk;
    int head;

    template <typename Value>
    GLOAM_DEVICE ChunkRows<Value> rows(const HeadsOf<Value>& tensor, int first_column = 0) const {
      return rows_of(tensor, chunk, head, first_column);
    }
    template <typename Value>
    GLOAM_DEVICE ChunkRows<Value> own_channels(const HeadsOf<Value>& tensor) const {
      return rows(tensor, warp_index() * kTile);
    }
  };

  // The gradients of the warp's channels. They start as dQ, dK and dW, and end as those of the readers and writers that
  // are decayed only within their own tile.
  struct Sums {
    Tile to_queries[kTokenTiles];
    Tile to_keys[kTokenTiles];
    Tile to_writers[kTokenTiles];
    Tile read_by_new_state;  // to be summed over its rows

    // Moves all tiles so many places towards the first, in a ring, so that loops need not index registers.
    GLOAM_DEVICE void rotate(int places) {
      const Sums old = *this;
      GLOAM_UNROLL
      for (int place = 0; place < kTokenTiles; ++place) {
        to_queries[place] = old.to_queries[(place + places) % kTokenTiles];
        to_keys[place] = old.to_keys[(place + places) % kTokenTiles];
        to_writers[place] = old.to_writers[(place + places) % kTokenTiles];
      }
    }
  };

  struct StateTiles {
    Left before[kStepTiles];
    Left to_after[kStepTiles];
  };

  // For one tile of tokens. `balance` has the pairs that a token reads, less those that it writes.
  struct TileGradients {
    Tile to_queries;
    Tile to_keys;
    Tile balance;
  };

  static bool fits(const Problem& problem, const Card& /*card*/) { return problem.sizes.supported(); }
  static int64_t blocks(const Problem& problem) { return problem.sizes.chunks * problem.sizes.heads; }

  GLOAM_DEVICE static StateTiles request(const Problem& problem, Shared& shared, const Place& place, int step) {
    Step& to = shared.steps[step % 2];
    to.out_gradient.request<kThreads>(place.rows(problem.out_gradient, step * kStepColumns));
    to.write_gradients.request<kThreads>(place.rows(problem.write_gradients, step * kStepColumns));
    to.errors.request<kThreads>(place.rows(problem.errors, step * kStepColumns));
    commit_copies();
    StateTiles states;
    GLOAM_UNROLL
    for (int part = 0; part < kStepTiles; ++part) {
      const int64_t offset =
          snapshot_offset(problem.sizes, place.index, place.head, step * kStepTiles + part, warp_index());
      states.before[part] = load<Left>(problem.states + offset);
      states.to_after[part] = load<Left>(problem.state_gradients + offset);
    }
    return states;
  }

  GLOAM_DEVICE static void add_step(const Step& step, const StateTiles& states, Sums& sums,
                                    Tile (&pairs)[kTokenTiles]) {
    const int pair_row = warp_index() % kTokenTiles;
    const auto& pair_readers = warp_index() < kTokenTiles ? step.out_gradient : step.write_gradients;
    GLOAM_UNROLL
    for (int part = 0; part < kStepTiles; ++part) {
      sums.read_by_new_state = sums.read_by_new_state + widened(states.before[part]) * widened(states.to_after[part]);
      const Right before = as_right(states.before[part]);
      const Right to_after = as_right(states.to_after[part]);
      const Left pair_reader = pair_readers.left(pair_row, part);
      GLOAM_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const Left errors = step.errors.left(tile, part);
        add_product(sums.to_queries[tile], step.out_gradient.left(tile, part), before);
        add_product(sums.to_keys[tile], step.write_gradients.left(tile, part), before);
        add_product(sums.to_writers[tile], errors, to_after);
        if (tile <= pair_row) add_product(pairs[tile], pair_reader, as_transposed_right(errors));
      }
    }
  }

  // Takes the warp's row of dout E' or of Z E'.
  GLOAM_DEVICE static void write_pairs(const Tile (&pairs)[kTokenTiles], Shared& shared,
                                       const ChunkRows<float>& to_betas) {
    const int pair_row = warp_index() % kTokenTiles;
    const bool of_keys = warp_index() >= kTokenTiles;
    const Tile factors = of_keys ? -by_row(shared.betas, pair_row) : filled(1);
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      Tile scaled = pairs[tile] * factors * by_column(shared.betas, tile);
      GLOAM_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const int row = pair_row * kTile + row_of_slot(slot);
        const int column = tile * kTile + column_of_slot(slot);
        if (of_keys && column == row && row < to_betas.tokens) *to_betas[row] = pairs[tile][slot];
        if (column > row || (of_keys && column == row)) scaled[slot] = 0;
      }
      (of_keys ? shared.to_key_pairs : shared.to_query_pairs).write(pair_row, tile, rounded(scaled));
    }
  }

  GLOAM_DEVICE static void sum_over_values(const Problem& problem, Shared& shared, const Place& place, Sums& sums) {
    const int steps = static_cast<int>(problem.sizes.value_width / kStepColumns);
    Tile pairs[kTokenTiles] = {};
    StateTiles next = request(problem, shared, place, 0);
    GLOAM_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const StateTiles states = next;
      wait_for_copies<0>();
      sync_block();
      if (step + 1 < steps) next = request(problem, shared, place, step + 1);
      add_step(shared.steps[step % 2], states, sums, pairs);
    }
    write_pairs(pairs, shared, place.rows(problem.gradients.betas));
    GLOAM_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      sums.to_keys[tile] = -sums.to_keys[tile] * by_row(shared.betas, tile);
      sums.to_writers[tile] = sums.to_writers[tile] * by_row(shared.betas, tile);
    }
  }

  // Gives the readers of later tiles their gradient from the writers of this one, whose sums are in the first place.
  GLOAM_DEVICE static void pass_to_later(const Shared& shared, int tile, const Tile& log_decays, Sums& sums) {
    const Decays decays = tile_decays(log_decays);
    const Left writers = rounded(own_tile(shared.keys, tile) * decays.until_end);
    sums.read_by_new_state = sums.read_by_new_state * decays.whole + widened(writers) * sums.to_writers[0];
    const Right written = as_right(writers);
    GLOAM_UNROLL
    for (int place = 1; place < kTokenTiles; ++place) {
      if (const int later = tile + place; later < kTokenTiles) {
        sums.to_queries[place] = sums.to_queries[place] * decays.whole;
        sums.to_keys[place] = sums.to_keys[place] * decays.whole;
        add_product(sums.to_queries[place], shared.to_query_pairs.left(later, tile), written);
        add_product(sums.to_keys[place], shared.to_key_pairs.left(later, tile), written);
      }
    }
  }

  GLOAM_DEVICE static Left pairs_of_level(const Left& pairs, int level) {
    Left kept;
    GLOAM_UNROLL
    for (int slot = 0; slot < kSlots; slot += 2) {
      const Pair mask =
          (is_pair_of_level(slot, level) ? 0xFFFFU : 0U) | (is_pair_of_level(slot + 1, level) ? 0xFFFF0000U : 0U);
      kept.pairs[slot / 2] = pairs.pairs[slot / 2] & mask;
    }
    return kept;
  }

  // The pairs among a tile's own tokens. At one level a key either reads or writes, so one sum serves for both.
  GLOAM_DEVICE static void pass_within(const Shared& shared, int tile, const Tile& log_decays,
                                       TileGradients& gradients) {
    const Tile with_itself = tile_of([&](int slot) {
      const int token = tile * kTile + row_of_slot(slot);
      return widen(shared.to_query_pairs.values[token][token]);
    });
    gradients.to_queries = gradients.to_queries + with_itself * own_tile(shared.keys, tile);
    gradients.to_keys = gradients.to_keys + with_itself * own_tile(shared.queries, tile);
    const Left key_pairs = rounded(widened(shared.to_key_pairs.left(tile, tile)) +
                                   widened(shared.to_key_pairs.transposed_left(tile, tile)));
    climb_levels(log_decays, [&](int level, const Tile& factors) {
      const Left scaled_queries = rounded(own_tile(shared.queries, tile) * factors);
      const Left scaled_keys = rounded(own_tile(shared.keys, tile) * factors);
      const Right other_keys = as_right(scaled_keys);
      const Tile to_queries = product(pairs_of_level(shared.to_query_pairs.left(tile, tile), level), other_keys);
      Tile to_keys = product(pairs_of_level(key_pairs, level), other_keys);
      add_product(to_keys, pairs_of_level(shared.to_query_pairs.transposed_left(tile, tile), level),
                  as_right(scaled_queries));
      const Tile signs = tile_of([&](int slot) { return in_later_half(slot, level) ? 1.0F : -1.0F; });
      gradients = {gradients.to_queries + factors * to_queries, gradients.to_keys + factors * to_keys,
                   gradients.balance + widened(scaled_queries) * to_queries + signs * widened(scaled_keys) * to_keys};
    });
  }

  // Gives the writers of earlier tiles their gradient from the readers of this one, and returns all that it has from
  // other tiles. Its sums are in the last place. The others then move up.
  GLOAM_DEVICE static TileGradients pass_to_earlier(const Shared& shared, int tile, const Tile& log_decays,
                                                    Sums& sums) {
    const Decays decays = tile_decays(log_decays);
    const Left reading_queries = rounded(own_tile(shared.queries, tile) * decays.since_start);
    const Left reading_keys = rounded(own_tile(shared.keys, tile) * decays.since_start);
    const Left writers = rounded(own_tile(shared.keys, tile) * decays.until_end);
    constexpr int kLast = kTokenTiles - 1;
    const TileGradients across{decays.since_start * sums.to_queries[kLast],
                               decays.since_start * sums.to_keys[kLast] + decays.until_end * sums.to_writers[kLast],
                               widened(reading_queries) * sums.to_queries[kLast] +
                                   widened(reading_keys) * sums.to_keys[kLast] -
                                   widened(writers) * sums.to_writers[kLast]};

    const Right query_readers = as_right(reading_queries);
    const Right key_readers = as_right(reading_keys);
    GLOAM_UNROLL
    for (int place = kLast; place > 0; --place) {
      sums.to_queries[place] = sums.to_queries[place - 1];
      sums.to_keys[place] = sums.to_keys[place - 1];
      sums.to_writers[place] = sums.to_writers[place - 1] * decays.whole;
      if (const int earlier = tile - 1 - (kLast - place); earlier >= 0) {
        add_product(sums.to_writers[place], shared.to_query_pairs.transposed_left(tile, earlier), query_readers);
        add_product(sums.to_writers[place], shared.to_key_pairs.transposed_left(tile, earlier), key_readers);
      }
    }
    sums.to_queries[0] = sums.to_keys[0] = sums.to_writers[0] = {};  // which frees their registers
    return across;
  }

  // Each row plus all later ones plus `carried`, to which all rows are then added.
  GLOAM_DEVICE static Tile sum_backwards(const Tile& rows, Tile& carried) {
    Tile from_here = rows + carried;
    Tile whole = rows;
    GLOAM_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      const Tile other = from_other_half(whole, level);
      from_here = from_here + tile_of([&](int slot) { return in_later_half(slot, level) ? 0.0F : other[slot]; });
      whole = whole + other;
    }
    carried = same_in_all_rows(carried + whole);
    return from_here;
  }

  GLOAM_DEVICE static void run(const Problem& problem, Shared& shared) {
    const int heads = static_cast<int>(problem.sizes.heads);
    const Place place{block_index() / heads, problem.chunks[block_index() / heads], block_index() % heads};
    shared.queries.request<kThreads>(place.rows(problem.inputs.queries));
    shared.keys.request<kThreads>(place.rows(problem.inputs.keys));
    if (const int token = thread_index(); token < kChunkTokens) {
      shared.betas[token] = token < place.chunk.tokens ? *place.rows(problem.inputs.betas)[token] : 0;
    }
    Sums sums{};
    sum_over_values(problem, shared, place, sums);
    const ChunkRows<float> all_log_decays = place.own_channels(problem.inputs.log_decays);
    Tile log_decays = load_tile(all_log_decays, 0);
    sync_block();

    GLOAM_NO_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Tile next = tile + 1 < kTokenTiles ? load_tile(all_log_decays, tile + 1) : log_decays;
      pass_to_later(shared, tile, log_decays, sums);
      sums.rotate(1);
      log_decays = next;
    }
    Tile spanning = sum_of_rows(sums.read_by_new_state);
    GLOAM_NO_UNROLL
    for (int tile = kTokenTiles - 1; tile >= 0; --tile) {
      TileGradients gradients = pass_to_earlier(shared, tile, log_decays, sums);
      pass_within(shared, tile, log_decays, gradients);
      if (tile > 0) log_decays = load_tile(all_log_decays, tile - 1);
      store_tile(place.own_channels(problem.gradients.queries), tile, rounded(gradients.to_queries));
      store_tile(place.own_channels(problem.gradients.keys), tile, rounded(gradients.to_keys));
      store_tile(place.own_channels(problem.gradients.log_decays), tile, sum_backwards(gradients.balance, spanning));
    }
  }
};

const Registration<GradientsKernel> kGradients;

}  // namespace
}  // namespace gloam::kernels::cuda::kda
