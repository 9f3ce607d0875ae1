#include "kernels/cpu/recurrence_chunk.h"

#include <numeric>

namespace gloam::kernels {
namespace {

void multiply_elements(const float* a, const float* b, float* out, int64_t count) {
  simd().multiply_add(a, b, nullptr, out, count);
}

void scale_elements(const float* a, float factor, float* out, int64_t count) {
  simd().scale_rows({a, 0, out, 0, 1, count}, &factor);
}

Panels pack_transposed(const InRows& rows, int64_t count, int64_t width, Scratch& storage) {
  // A Matrix serves for reading and for writing
  return pack_panels(float_matrix(const_cast<float*>(rows.data), count, width, rows.stride).transposed(), storage);
}

}  // namespace

void RecurrenceChunk::load(const RecurrenceInputs& inputs, int64_t head, Range tokens, Range later) {
  head_ = head;
  tokens_ = tokens;
  count_ = tokens.size();
  readers_ = inputs.betas.width > 0 ? 2 * count_ : count_;
  key_width_ = inputs.keys.width;
  value_width_ = inputs.values.width;
  values_ = own(inputs.values);
  constexpr int64_t kRows = 2 * kChunkTokens;
  for (Rows* rows : {&plain_, &from_start_, &to_end_, &decays_, &since_start_, &until_end_, &plain_gradients_,
                     &to_end_gradients_, &earlier_gradients_}) {
    rows->shape(kRows, key_width_);
  }
  for (Rows* rows : {&reads_, &errors_, &writes_, &read_gradients_, &write_gradients_}) {
    rows->shape(kRows, value_width_);
  }
  for (Rows* rows : {&pairs_, &pair_gradients_, &betas_}) rows->shape(kRows, kChunkTokens);

  const int64_t key_head = head / (inputs.values.heads / inputs.keys.heads);
  read_rows(inputs.queries.head(key_head).row_block(tokens), plain_[0], plain_.stride());
  read_rows(inputs.keys.head(key_head).row_block(tokens), plain_[count_], plain_.stride());
  load_decays(own(inputs.log_decays));
  for (int64_t token = 0; token < count_; ++token) {
    multiply_elements(plain_[token], since_start_[token], from_start_[token], key_width_);
    multiply_elements(plain_[count_ + token], since_start_[token], from_start_[count_ + token], key_width_);
    multiply_elements(plain_[count_ + token], until_end_[token], to_end_[token], key_width_);
  }
  spare_.reserve(count_ * plain_.stride());
  read_rows(own(inputs.betas), betas_[0], 1);

  ahead_.clear();
  for (const Heads* shared : {&inputs.queries, &inputs.keys}) fetch(shared->head(key_head).row_block(later));
  for (const Heads* input : {&inputs.log_decays, &inputs.values}) fetch(input->head(head).row_block(later));
}

ChunkPairs RecurrenceChunk::pairs_view(const Rows& pairs) const {
  return {.queries = plain_[0],
          .keys = plain_[count_],
          .decays = decays_[0],
          .tokens = count_,
          .width = key_width_,
          .stride = plain_.stride(),
          .query_pairs = pairs[0],
          .key_pairs = pairs[count_],
          .pair_stride = pairs.stride()};
}

void RecurrenceChunk::load_decays(const Matrix& log_decays) {
  read_rows(log_decays, decays_[0], decays_.stride());
  for (int64_t token = 0; token < count_; ++token) {
    simd().exp_shifted(decays_[token], log_decays.columns, 0);
    std::fill(decays_[token] + log_decays.columns, decays_[token] + key_width_, decays_[token][0]);
  }
  std::copy_n(decays_[0], key_width_, since_start_[0]);
  std::fill_n(until_end_[count_ - 1], key_width_, 1.0F);
  for (int64_t token = 1; token < count_; ++token) {
    const int64_t mirrored = count_ - token;
    multiply_elements(since_start_[token - 1], decays_[token], since_start_[token], key_width_);
    multiply_elements(until_end_[mirrored], decays_[mirrored], until_end_[mirrored - 1], key_width_);
  }
}

void RecurrenceChunk::pair() {
  std::fill(pairs_[0], pairs_[2 * count_], 0.0F);
  simd().decayed_pairs(pairs_view(pairs_), spare_.data());
}

void RecurrenceChunk::solve(const float* state) {
  state_ = state;
  pair();
  if (readers_ == count_) return read_rows(values_, writes_[0], writes_.stride());
  read_rows(values_, errors_[0], errors_.stride());
  multiply(from_start_.from(count_), unpacked({state_, reads_.stride()}), reads_.into(count_),
           {count_, key_width_, value_width_}, Write::kReplace);
  for (int64_t token = 0; token < count_; ++token) {
    const int64_t key = count_ + token;
    multiply(pairs_.from(key), unpacked(writes_.from()), reads_.into(key), {1, token, value_width_}, Write::kAdd);
    for (int64_t i = 0; i < value_width_; ++i) errors_[token][i] -= reads_[key][i];
    scale_elements(errors_[token], betas_[0][token], writes_[token], value_width_);
  }
}

// [pairs, errors]
int64_t RecurrenceChunk::solution_size(int64_t value_width) { return kChunkTokens * (2 * kChunkTokens + value_width); }

void RecurrenceChunk::keep(float* solution) const {
  simd().copy_float32({pairs_[0], pairs_.stride(), solution, kChunkTokens, 2 * count_, kChunkTokens});
  if (readers_ == count_) return;
  simd().copy_float32({errors_[0], errors_.stride(), solution + solution_size(0), value_width_, count_, value_width_});
}

void RecurrenceChunk::recall(const float* state, const float* solution) {
  state_ = state;
  simd().copy_float32({solution, kChunkTokens, pairs_[0], pairs_.stride(), 2 * count_, kChunkTokens});
  if (readers_ == count_) return read_rows(values_, writes_[0], writes_.stride());
  simd().copy_float32({solution + solution_size(0), value_width_, errors_[0], errors_.stride(), count_, value_width_});
  simd().scale_rows({errors_[0], errors_.stride(), writes_[0], writes_.stride(), count_, value_width_}, betas_[0]);
}

void RecurrenceChunk::write_output(const Matrix& out) {
  multiply(from_start_.from(), unpacked({state_, reads_.stride()}), reads_.into(), {count_, key_width_, value_width_},
           Write::kReplace);
  multiply(pairs_.from(), unpacked(writes_.from()), reads_.into(), {count_, count_, value_width_}, Write::kAdd);
  write_rows(reads_[0], reads_.stride(), out);
}

void RecurrenceChunk::decay_state(const float* state, float* decayed) const {
  simd().scale_rows({state, reads_.stride(), decayed, reads_.stride(), key_width_, value_width_},
                    since_start_[count_ - 1]);
}

void RecurrenceChunk::advance(float* state) {
  decay_state(state_, state);
  multiply(to_end_.transposed(), unpacked(writes_.from()), {state, reads_.stride()}, {key_width_, count_, value_width_},
           Write::kAdd);
}

void RecurrenceChunk::backward(const Matrix& out_gradient, float* state_gradient, const RecurrenceInputs& gradients) {
  const InRows state{state_, reads_.stride()};
  const InRows after{state_gradient, reads_.stride()};
  solve_backward(out_gradient, state_gradient, betas_[1]);
  if (readers_ > count_) write_rows(betas_[1], 1, own(gradients.betas));
  write_rows(write_gradients_[0], write_gradients_.stride(), own(gradients.values));

  std::fill(plain_gradients_[readers_], plain_gradients_[2 * count_], 0.0F);
  std::fill(pair_gradients_[readers_], pair_gradients_[2 * count_], 0.0F);
  multiply(read_gradients_.from(), pack_transposed(state, key_width_, value_width_, packed_), plain_gradients_.into(),
           {readers_, value_width_, key_width_}, Write::kReplace);
  multiply(read_gradients_.from(), pack_transposed(writes_.from(), count_, value_width_, packed_),
           pair_gradients_.into(), {readers_, value_width_, count_}, Write::kReplace);
  multiply(writes_.from(), pack_transposed(after, key_width_, value_width_, packed_), to_end_gradients_.into(),
           {count_, value_width_, key_width_}, Write::kReplace);

  decay_state(state_gradient, state_gradient);
  float* through_state = spare_.data();
  for (int64_t channel = 0; channel < key_width_; ++channel) {
    through_state[channel] = simd().dot(state.row(channel), after.row(channel), value_width_);
  }
  add_reads_to(state_gradient);
  write_key_gradients(through_state, gradients);
}

void RecurrenceChunk::retreat(const Matrix& out_gradient, float* state_gradient) {
  solve_backward(out_gradient, state_gradient, nullptr);
  decay_state(state_gradient, state_gradient);
  add_reads_to(state_gradient);
}

void RecurrenceChunk::add_reads_to(float* state_gradient) {
  multiply(from_start_.transposed(), unpacked(read_gradients_.from()), {state_gradient, reads_.stride()},
           {key_width_, readers_, value_width_}, Write::kAdd);
}

// Finds the gradient of u, and from that those of the values, the betas and the keys' reads, last token first.
void RecurrenceChunk::solve_backward(const Matrix& out_gradient, const float* state_gradient, float* beta_gradients) {
  read_rows(out_gradient, read_gradients_[0], read_gradients_.stride());
  multiply(pairs_.transposed(), unpacked(read_gradients_.from()), write_gradients_.into(),
           {count_, count_, value_width_}, Write::kReplace);
  multiply(to_end_.from(), unpacked({state_gradient, reads_.stride()}), write_gradients_.into(),
           {count_, key_width_, value_width_}, Write::kAdd);
  for (int64_t token = count_ - 1; readers_ > count_ && token >= 0; --token) {
    const int64_t key = count_ + token;
    float* gradient = write_gradients_[token];
    multiply({pairs_[key] + pairs_.stride() + token, 1, pairs_.stride()}, unpacked(read_gradients_.from(key + 1)),
             write_gradients_.into(token), {1, count_ - 1 - token, value_width_}, Write::kAdd);
    if (beta_gradients != nullptr) beta_gradients[token] = simd().dot(gradient, errors_[token], value_width_);
    scale_elements(gradient, betas_[0][token], gradient, value_width_);
    scale_elements(gradient, -1, read_gradients_[key], value_width_);
  }
}

// A token's log decay acts on every term that spans it. Terms that span no token are kept out of its gradient rather
// than cancelled in it, so that the gradient vanishes with the decay's factor, as it should.
void RecurrenceChunk::write_key_gradients(const float* end_decay_gradient, const RecurrenceInputs& gradients) {
  for (int64_t row = 0; row < 2 * count_; ++row) {
    multiply_elements(plain_gradients_[row], since_start_[row % count_], plain_gradients_[row], key_width_);
  }
  simd().decayed_pairs_gradient(pairs_view(pair_gradients_), plain_gradients_[0], plain_gradients_[count_],
                                earlier_gradients_[0]);

  // Two running sums: over the terms that end at or after a token, and over the writes before it that reach the end.
  const Rows& to_decays = from_start_;
  std::fill_n(to_decays[count_], key_width_, 0.0F);
  for (int64_t token = count_ - 1; token >= 0; --token) {
    for (int64_t i = 0; i < key_width_; ++i) {
      to_decays[token][i] =
          to_decays[token + 1][i] + plain_[token][i] * plain_gradients_[token][i] +
          plain_[count_ + token][i] * (plain_gradients_[count_ + token][i] - earlier_gradients_[token][i]);
    }
  }
  float* spanning = to_decays[count_];
  std::copy_n(end_decay_gradient, key_width_, spanning);
  for (int64_t token = 0; token < count_; ++token) {
    const float with_itself = pair_gradients_[token][token];
    float* to_decay = to_decays[token];
    for (int64_t i = 0; i < key_width_; ++i) {
      to_decay[i] += spanning[i];
      spanning[i] += to_end_[token][i] * to_end_gradients_[token][i];
      plain_gradients_[token][i] += with_itself * plain_[count_ + token][i];
      plain_gradients_[count_ + token][i] += with_itself * plain_[token][i] + earlier_gradients_[token][i] +
                                             to_end_gradients_[token][i] * until_end_[token][i];
    }
    if (gradients.log_decays.width == 1) to_decay[0] = std::accumulate(to_decay, to_decay + key_width_, 0.0F);
  }
  write_rows(plain_gradients_[0], plain_gradients_.stride(), own(gradients.queries));
  write_rows(plain_gradients_[count_], plain_gradients_.stride(), own(gradients.keys));
  write_rows(to_decays[0], to_decays.stride(), own(gradients.log_decays));
}

}  // namespace gloam::kernels
