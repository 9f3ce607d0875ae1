// Sums and activations along a row.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd/vector.h"

namespace gloam::kernels {
namespace {

inline float dot(const float* a, const float* b, int64_t count) {
  constexpr int64_t kChains = 4;  // one would wait for each of its own steps
  Floats sums[kChains] = {};
  const int64_t whole = count - count % (kChains * kLanes);
  for (int64_t at = 0; at < whole; at += kChains * kLanes) {
#pragma GCC unroll 4
    for (int64_t chain = 0; chain < kChains; ++chain) {
      sums[chain] += load(a + at + chain * kLanes) * load(b + at + chain * kLanes);
    }
  }
  for_vectors(count - whole,
              [&](int64_t at, int64_t lanes) { sums[0] += load(a + whole + at, lanes) * load(b + whole + at, lanes); });
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void dots(const float* a, const float* const* rows, int64_t count, float* out) {
  Floats sums[kDotRows] = {};
  for_vectors(count, [&](int64_t at, int64_t lanes) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kDotRows; ++row) sums[row] += load(a + at, lanes) * load(rows[row] + at, lanes);
  });
#pragma GCC unroll 8
  for (int64_t row = 0; row < kDotRows; ++row) out[row] = sum_of_lanes(sums[row]);
}

inline void weighted_relu_sum(const float* rows, int64_t stride, const float* weights, int64_t row_count, float* out,
                              int64_t count) {
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    Floats sum{};
    for (int64_t row = 0; row < row_count; ++row) {
      sum += maximum(Floats{}, load(rows + row * stride + at, lanes)) * weights[row];
    }
    store(sum, out + at, lanes);
  });
}

// The state is read row by row, as it lies in memory.
inline void advance_state(StateStep step) {
  const int64_t width = step.value_width;
  for (int64_t channel = 0; step.beta != nullptr && channel < step.key_width; ++channel) {
    const float* row = step.state + channel * step.stride;
    const float weight = step.decays[channel] * step.key[channel];
    for_vectors(width, [&](int64_t at, int64_t lanes) {
      store(load(step.value + at, lanes) - load(row + at, lanes) * weight, step.value + at, lanes);
    });
  }
  const float beta = step.beta != nullptr ? *step.beta : 1;
  for_vectors(width, [&](int64_t at, int64_t lanes) { store(Floats{}, step.out + at, lanes); });
  for (int64_t channel = 0; channel < step.key_width; ++channel) {
    float* row = step.state + channel * step.stride;
    const float decay = step.decays[channel];
    const float key = step.key[channel] * beta;
    const float query = step.query[channel];
    for_vectors(width, [&](int64_t at, int64_t lanes) {
      const Floats updated = load(row + at, lanes) * decay + load(step.value + at, lanes) * key;
      store(updated, row + at, lanes);
      store(load(step.out + at, lanes) + updated * query, step.out + at, lanes);
    });
  }
}

GLOAM_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exponential(-x)); }

// NaN passes through both.
GLOAM_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
GLOAM_INLINE Floats within(Floats x, float limit) { return maximum(splat(-limit), at_most(x, limit)); }

inline void swiglu(GatedRow row, float* out) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats x = at_most(load(row.gate + at, lanes), row.limit);
    store(x * sigmoid(x) * within(load(row.up + at, lanes), row.limit) * row.factor, out + at, lanes);
  });
}

inline float swiglu_gradient(GatedRow row, const float* out_gradient, float* gate_gradient, float* up_gradient) {
  Floats factor_gradient{};
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats gate = load(row.gate + at, lanes);
    const Floats up = load(row.up + at, lanes);
    const Floats x = at_most(gate, row.limit);
    const Floats linear = within(up, row.limit);
    const Floats incoming = load(out_gradient + at, lanes);
    const Floats open = sigmoid(x);
    const Floats silu = x * open;
    const Floats to_gate = incoming * row.factor * linear * (open + silu * (1.0F - open));
    store(gate > row.limit ? Floats{} : to_gate, gate_gradient + at, lanes);
    store(maximum(up, -up) > row.limit ? Floats{} : incoming * row.factor * silu, up_gradient + at, lanes);
    factor_gradient += incoming * silu * linear;
  });
  return sum_of_lanes(factor_gradient);
}

GLOAM_INLINE Floats load_or(const float* row, int64_t at, int64_t lanes, float absent) {
  return row != nullptr ? load(row + at, lanes) : splat(absent);
}

GLOAM_INLINE Floats gate_opening(const GateRow& row, int64_t at, int64_t lanes) {
  return sigmoid((load(row.x + at, lanes) + load_or(row.offsets, at, lanes, 0)) * load_or(row.rates, at, lanes, 1));
}

inline void gate(GateRow row, float* out) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    store(gate_opening(row, at, lanes) * row.factor * load_or(row.values, at, lanes, 1), out + at, lanes);
  });
}

inline void gate_gradient(GateRow row, const float* out_gradient, float* x_gradient, float* value_gradient) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats open = gate_opening(row, at, lanes);
    const Floats to_values = load(out_gradient + at, lanes) * row.factor * open;
    if (row.values != nullptr) store(to_values, value_gradient + at, lanes);
    store(to_values * (1.0F - open) * load_or(row.values, at, lanes, 1) * load_or(row.rates, at, lanes, 1),
          x_gradient + at, lanes);
  });
}

GLOAM_INLINE float inverse_rms(const NormedRow& row) {
  return 1 / __builtin_sqrtf(dot(row.x, row.x, row.count) / static_cast<float>(row.count) + row.epsilon);
}

inline void rms_norm(NormedRow row, float* out) {
  const float scale = inverse_rms(row);
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    store(load(row.x + at, lanes) * scale * load(row.weight + at, lanes), out + at, lanes);
  });
}

inline void rms_norm_gradient(NormedRow row, const float* out_gradient, float* x_gradient, float* weight_gradient) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    prefetch(row.x, at);
    store(load(out_gradient + at, lanes) * load(row.weight + at, lanes), x_gradient + at, lanes);
  });
  const float scale = inverse_rms(row);
  const float along_x = dot(x_gradient, row.x, row.count) * scale * scale / static_cast<float>(row.count);
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats x = load(row.x + at, lanes);
    store((load(x_gradient + at, lanes) - x * along_x) * scale, x_gradient + at, lanes);
    if (weight_gradient == nullptr) return;
    store(load(weight_gradient + at, lanes) + load(out_gradient + at, lanes) * x * scale, weight_gradient + at, lanes);
  });
}

GLOAM_INLINE Floats sum_of_taps(const FilteredRow& row, int64_t at, int64_t lanes) {
  Floats sum = load(row.bias + at, lanes);
  if (row.tap_count > 0) prefetch(row.taps[row.tap_count - 1].x, at + row.ahead);
  for (int64_t tap = 0; tap < row.tap_count; ++tap) {
    sum += load(row.taps[tap].x + at, lanes) * load(row.taps[tap].filter + at, lanes);
  }
  return sum;
}

inline void filter_row(FilteredRow row, float* out) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats sum = sum_of_taps(row, at, lanes);
    prefetch(out, at + row.ahead);
    store(sum * sigmoid(sum), out + at, lanes);
  });
}

inline void filter_row_gradient(FilteredRow row, const float* out_gradient, float* sum_gradient) {
  for_vectors(row.count, [&](int64_t at, int64_t lanes) {
    const Floats sum = sum_of_taps(row, at, lanes);
    const Floats open = sigmoid(sum);
    const Floats to_sum = load(out_gradient + at, lanes) * (open + sum * open * (1.0F - open));
    prefetch(out_gradient, at + row.ahead);
    if (row.tap_count > 0) prefetch(row.taps[row.tap_count - 1].x_gradient, at + row.ahead);
    store(to_sum, sum_gradient + at, lanes);
    for (int64_t index = 0; index < row.tap_count; ++index) {
      const Tap tap = row.taps[index];
      store(load(tap.x_gradient + at, lanes) + to_sum * load(tap.filter + at, lanes), tap.x_gradient + at, lanes);
    }
  });
}

// The outputs from `first` on. All rows are read side by side, which takes memory at its full rate.
template <int64_t Outputs>
void mix_rows_from(const Mixture& given, int64_t first) {
  const Mixture mixture = given;
  for (; first + Outputs <= mixture.out_count; first += Outputs) {
    const float* weights = mixture.weights + first * mixture.weight_stride;
    float* out = mixture.out + first * mixture.out_stride;
    for_vectors(mixture.width, [&](int64_t at, int64_t lanes) GLOAM_INLINE_LAMBDA {
      Floats sums[Outputs] = {};
      for (int64_t row = 0; row < mixture.row_count; ++row) {
        const Floats values = load(mixture.rows[row] + at, lanes);
#pragma GCC unroll 4
        for (int64_t i = 0; i < Outputs; ++i) {
          sums[i] += values * weights[i * mixture.weight_stride + row * mixture.weight_step];
        }
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < Outputs; ++i) store(sums[i], out + i * mixture.out_stride + at, lanes);
    });
  }
  if constexpr (Outputs > 1) mix_rows_from<Outputs / 2>(given, first);
}

inline void mix_rows(const Mixture& mixture) { mix_rows_from<4>(mixture, 0); }

inline void multiply_add(const float* a, const float* b, const float* addend, float* out, int64_t count) {
  for_vectors(count, [&](int64_t at, int64_t lanes) {
    store(load(a + at, lanes) * load(b + at, lanes) + load_or(addend, at, lanes, -0.0F), out + at, lanes);
  });
}

}  // namespace
}  // namespace gloam::kernels
