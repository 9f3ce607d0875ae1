#include "kernels/cpu/rowwise.h"

#include <cmath>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/threads.h"

namespace gloam::kernels {
namespace {

template <int64_t Step>
void turn_pairs(float* first, float* second, const float* cosines, const float* sines, float direction, int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float x = first[pair * Step];
    const float y = second[pair * Step];
    const float sine = direction * sines[pair];
    first[pair * Step] = x * cosines[pair] - y * sine;
    second[pair * Step] = y * cosines[pair] + x * sine;
  }
}

class GateRows {
 public:
  explicit GateRows(const Gate& terms) : terms_(&terms), x_(terms.x), values_(terms.values) {}

  GateRow read(int64_t row) {
    const float* values = terms_->values.columns > 0 ? values_.read(row) : nullptr;
    return {x_.read(row), terms_->offsets, terms_->rates, values, terms_->factor, terms_->x.columns};
  }

 private:
  const Gate* terms_;
  FloatRows x_;
  FloatRows values_;
};

}  // namespace

void rms_norm(const Matrix& x, const float* weight, float epsilon, const Matrix& out) {
  const int64_t width = x.columns;
  parallel_rows(x.rows, width, [&](Range rows) {
    FloatRows inputs(x);
    const FloatRows outputs(out);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd().rms_norm({inputs.read(row), weight, epsilon, width}, outputs.slot(row));
      outputs.commit(row);
    }
  });
}

void rms_norm_backward(const Matrix& x, const float* weight, float epsilon, const Matrix& out_gradient,
                       const Matrix& x_gradient, float* weight_gradients) {
  const int64_t width = x.columns;
  const std::vector<Range> blocks = pieces({0, x.rows}, kNormBlockRows);
  parallel_shares(std::ssize(blocks), [&](int64_t block) {
    FloatRows inputs(x);
    FloatRows incoming(out_gradient);
    const FloatRows outgoing(x_gradient);
    float* weight_sums = weight_gradients != nullptr ? weight_gradients + block * width : nullptr;
    if (weight_sums != nullptr) std::fill_n(weight_sums, width, 0.0F);
    for (int64_t row = blocks[block].begin; row < blocks[block].end; ++row) {
      simd().rms_norm_gradient({inputs.read(row), weight, epsilon, width}, incoming.read(row), outgoing.slot(row),
                               weight_sums);
      outgoing.commit(row);
    }
  });
}

void swiglu(const Matrix& gate, const Matrix& up, const float* factors, float limit, const Matrix& out) {
  parallel_rows(gate.rows, gate.columns, [&](Range rows) {
    FloatRows gates(gate);
    FloatRows ups(up);
    const FloatRows outputs(out);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd().swiglu({gates.read(row), ups.read(row), factors != nullptr ? factors[row] : 1, limit, gate.columns},
                    outputs.slot(row));
      outputs.commit(row);
    }
  });
}

void swiglu_backward(const Matrix& gate, const Matrix& up, const float* factors, float limit,
                     const Matrix& out_gradient, const Matrix& gate_gradient, const Matrix& up_gradient,
                     float* factor_gradients) {
  parallel_rows(gate.rows, gate.columns, [&](Range rows) {
    FloatRows gates(gate);
    FloatRows ups(up);
    FloatRows incoming(out_gradient);
    const FloatRows to_gates(gate_gradient);
    const FloatRows to_ups(up_gradient);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float to_factor = simd().swiglu_gradient(
          {gates.read(row), ups.read(row), factors != nullptr ? factors[row] : 1, limit, gate.columns},
          incoming.read(row), to_gates.slot(row), to_ups.slot(row));
      to_gates.commit(row);
      to_ups.commit(row);
      if (factors != nullptr) factor_gradients[row] = to_factor;
    }
  });
}

void gate(const Gate& terms, const Matrix& out) {
  parallel_rows(out.rows, out.columns, [&](Range rows) {
    GateRows inputs(terms);
    const FloatRows outputs(out);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd().gate(inputs.read(row), outputs.slot(row));
      outputs.commit(row);
    }
  });
}

void gate_backward(const Gate& terms, const Matrix& out_gradient, const Matrix& x_gradient,
                   const Matrix& value_gradient) {
  parallel_rows(out_gradient.rows, out_gradient.columns, [&](Range rows) {
    GateRows inputs(terms);
    FloatRows incoming(out_gradient);
    const FloatRows to_x(x_gradient);
    const FloatRows to_values(value_gradient);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd().gate_gradient(inputs.read(row), incoming.read(row), to_x.slot(row), to_values.slot(row));
      to_x.commit(row);
      to_values.commit(row);
    }
  });
}

void rotate(const Heads& x, const Rotation& rotation, const Heads& out) {
  const float direction = rotation.inverse ? -1 : 1;
  const int64_t pairs = rotation.pairs;
  parallel_rows(x.tokens, x.heads * x.width, [&](Range tokens) {
    thread_local Scratch buffer;
    const bool in_place = out.element == Element::kFloat32 && out.head_stride == x.width;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      float* heads = in_place ? static_cast<float*>(out.token(token).data) : buffer.reserve(x.heads * x.width);
      const float* cosines = rotation.cosines + token * pairs;
      const float* sines = rotation.sines + token * pairs;
      read_rows(x.token(token), heads, x.width);
      for (int64_t head = 0; head < x.heads; ++head) {
        float* first = heads + head * x.width + rotation.first_channel;
        if (rotation.interleaved) {
          turn_pairs<2>(first, first + 1, cosines, sines, direction, pairs);
        } else {
          turn_pairs<1>(first, first + pairs, cosines, sines, direction, pairs);
        }
      }
      if (!in_place) write_rows(heads, x.width, out.token(token));
    }
  });
}

void sum_rows(const Matrix& x, const int64_t* sources, int64_t count, const Matrix& out) {
  const int64_t width = x.columns;
  parallel_rows(out.rows, width * count, [&](Range rows) {
    std::vector<Scratch> converted(count);
    std::vector<const float*> terms(count);
    const FloatRows outputs(out);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t term = 0; term < count; ++term) {
        const int64_t source = sources != nullptr ? sources[row * count + term] : row * count + term;
        terms[term] = as_float32(x.row_block({source, source + 1}), converted[term]).data;
      }
      constexpr float kOne = 1;
      simd().mix_rows({terms.data(), count, width, &kOne, 0, 0, outputs.slot(row), 0, 1});
      outputs.commit(row);
    }
  });
}

void log_sum_exp(const Matrix& logits, float* log_sums, float* peaks) {
  parallel_rows(logits.rows, logits.columns, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      log_sums[row] =
          simd().log_sum_exp(static_cast<const float*>(logits.address(row, 0)), logits.columns, &peaks[row]);
    }
  });
}

void exponentiate(const Matrix& logits, const float* log_sums) {
  parallel_rows(logits.rows, logits.columns, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd().exp_shifted(static_cast<float*>(logits.address(row, 0)), logits.columns, log_sums[row]);
    }
  });
}

}  // namespace gloam::kernels
