// Dot products of the pairs of tokens in a chunk of a recurrence, under a decay for each channel.
//
// The decay between two tokens is built up as a product of factors that are at most 1. The usual quotient of two
// cumulative decays would overflow when they are strong.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

inline void decayed_pairs(const ChunkPairs& pairs, float* decayed_keys) {
  const ChunkPairs chunk = pairs;
  for (int64_t later = 0; later < chunk.tokens; ++later) {
    const int64_t row = later * chunk.stride;
    for_vectors(chunk.width, [&](int64_t at, int64_t lanes) {
      store(load(chunk.keys + row + at, lanes), decayed_keys + row + at, lanes);
    });
    for (int64_t earlier = 0; earlier <= later; ++earlier) {
      float* decayed = decayed_keys + earlier * chunk.stride;
      Floats with_query{};
      Floats with_key{};
      for_vectors(chunk.width, [&](int64_t at, int64_t lanes) {
        Floats key = load(decayed + at, lanes);
        if (earlier < later) key *= load(chunk.decays + row + at, lanes);
        store(key, decayed + at, lanes);
        with_query += key * load(chunk.queries + row + at, lanes);
        with_key += key * load(chunk.keys + row + at, lanes);
      });
      chunk.query_pairs[later * chunk.pair_stride + earlier] = sum_of_lanes(with_query);
      chunk.key_pairs[later * chunk.pair_stride + earlier] = sum_of_lanes(with_key);
    }
  }
}

inline void decayed_pairs_gradient(const ChunkPairs& pairs, float* to_queries, float* to_later_keys,
                                   float* to_earlier_keys) {
  const ChunkPairs chunk = pairs;
  for_vectors(chunk.width, [&](int64_t at, int64_t lanes) {
    for (int64_t later = 0; later < chunk.tokens; ++later) {
      const int64_t row = later * chunk.stride + at;
      const Floats query = load(chunk.queries + row, lanes);
      const Floats key = load(chunk.keys + row, lanes);
      Floats to_query = load(to_queries + row, lanes);
      Floats to_key = load(to_later_keys + row, lanes);
      Floats decay = splat(1);
      for (int64_t earlier = later - 1; earlier >= 0; --earlier) {
        const int64_t other = earlier * chunk.stride + at;
        const float by_query = chunk.query_pairs[later * chunk.pair_stride + earlier];
        const float by_key = chunk.key_pairs[later * chunk.pair_stride + earlier];
        decay *= load(chunk.decays + other + chunk.stride, lanes);
        const Floats decayed = load(chunk.keys + other, lanes) * decay;
        to_query += decayed * by_query;
        to_key += decayed * by_key;
        store(load(to_earlier_keys + other, lanes) + (query * by_query + key * by_key) * decay, to_earlier_keys + other,
              lanes);
      }
      store(to_query, to_queries + row, lanes);
      store(to_key, to_later_keys + row, lanes);
      store(Floats{}, to_earlier_keys + row, lanes);
    }
  });
}

}  // namespace
}  // namespace gloam::kernels
