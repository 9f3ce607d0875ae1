#include "data/feed.h"

#include <cmath>
#include <numeric>

#include "base/random.h"

namespace gloam {
namespace {

std::vector<double> values_at(std::span<const OrderSettings::Point> points, int64_t tokens) {
  const auto next = std::ranges::upper_bound(points, tokens, {}, &OrderSettings::Point::tokens);
  if (next == points.begin()) return next->values;
  const OrderSettings::Point& last = *std::prev(next);
  std::vector<double> values = last.values;
  if (next == points.end()) return values;
  const double progress = static_cast<double>(tokens - last.tokens) / static_cast<double>(next->tokens - last.tokens);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = std::lerp(values[index], next->values[index], progress);
  }
  return values;
}

}  // namespace

int64_t OrderSettings::examples_in_step(int64_t tokens_of_example) const {
  double most = 0;
  for (const Point& point : batch_tokens) most = std::max(most, point.values.front());
  return batch_tokens.empty() ? batch_size : std::max<int64_t>(static_cast<int64_t>(most) / tokens_of_example, 1);
}

Feed::Feed(const OrderSettings& settings, const Dataset& dataset, const DataPlace& start)
    : settings_(&settings), dataset_(&dataset), place_(start), counts_(dataset.examples()) {
  bool has_seen_some = false;
  for (const Dataset::Shard& shard : dataset.shards()) {
    const auto earlier = start.files.find(shard.fingerprint);
    has_seen_some = has_seen_some || earlier != start.files.end();
    tokens_by_shard_.push_back(earlier != start.files.end() ? earlier->second.tokens : 0);
  }
  for (size_t index = 0; const Dataset::Source& source : dataset.sources()) {
    for (const OrderSettings::Point& point : settings.token_weights) {
      require(point.values[index] == 0 || !source.examples.empty(), source.name,
              " has no sample left to train on, so it cannot have its share of --token-weights.");
    }
    ++index;
  }
  place_.longest = std::max(start.longest, dataset.longest());
  place_.order = order_fingerprint();
  is_in_new_order_ = start.order != 0 && start.order != place_.order;
  if (is_in_new_order_) {
    place_.draws = 0;
    place_.credits.clear();
  }
  if (!settings.token_weights.empty() || (is_in_new_order_ ? has_seen_some : !start.credits.empty())) {
    blend_.emplace(dataset, settings.seed, place_.credits);
    counts_ = start.counts_in(dataset);
  } else {
    replay_epochs(/*counts_tokens=*/start.order == 0);
  }
}

uint64_t Feed::order_fingerprint() const {
  Json choices{settings_->seed.has_value(), settings_->seed.value_or(0)};
  for (const MixturePart& part : dataset_->parts()) choices.push_back({part.samples, part.weight});
  for (const auto& [tokens, weights] : settings_->token_weights) choices.push_back({tokens, weights});
  for (const Dataset::Source& source : dataset_->sources()) choices.push_back(source.examples.end);
  uint64_t hash = derive(dataset_->fingerprint(), to_line(choices));
  for (int64_t index = 0; index < dataset_->size(); ++index) hash = derive(hash, dataset_->length(index));
  return hash;
}

void Feed::replay_epochs(bool counts_tokens) {
  SampleOrder& order = epochs_.emplace(dataset_->parts(), settings_->seed);
  for (int64_t draw = 0; draw < place_.draws; ++draw) {
    const int64_t example = order.at(draw);
    ++counts_[example];
    if (counts_tokens) count_tokens(example);
  }
}

DataPlace Feed::place() const {
  DataPlace place = place_;
  if (blend_) place.credits = blend_->credits();
  place.record(*dataset_, counts_, tokens_by_shard_);
  return place;
}

std::vector<int64_t> Feed::tokens_by_source() const {
  std::vector<int64_t> tokens(dataset_->sources().size());
  for (size_t index = 0; const Dataset::Shard& shard : dataset_->shards()) {
    tokens[shard.source] += tokens_by_shard_[index++];
  }
  return tokens;
}

std::vector<double> Feed::shares() const {
  std::vector<double> weights;
  if (!settings_->token_weights.empty()) {
    weights = values_at(settings_->token_weights, place_.tokens);
  } else {
    const std::vector<MixturePart> parts = dataset_->parts();
    for (const Dataset::Source& source : dataset_->sources()) {
      weights.push_back(parts.size() > 1 ? parts[weights.size()].weight : static_cast<double>(source.examples.size()));
    }
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= sum;
  return weights;
}

// Nothing, unless the run's length is in epochs.
std::optional<int64_t> Feed::draws_left() const {
  if (settings_->max_steps || settings_->max_tokens) return std::nullopt;
  return std::max<int64_t>(1, std::llround(settings_->epochs * epoch_size())) - place_.draws;
}

bool Feed::has_ended() const {
  return place_.step >= settings_->max_steps.value_or(INT64_MAX) ||
         place_.tokens >= settings_->max_tokens.value_or(INT64_MAX) || draws_left().value_or(1) <= 0;
}

// Counting the steps takes a draw's time for each sample of the run.
void Feed::require_sane_length() const {
  constexpr double kAlwaysAllowed = 1e8;
  constexpr double kMostRounds = 1000;
  const auto examples = static_cast<double>(dataset_->examples());
  double tokens = 0;
  for (int64_t index = 0; index < dataset_->size(); ++index) tokens += static_cast<double>(dataset_->length(index));
  double rounds = settings_->epochs;
  if (settings_->max_tokens) rounds = static_cast<double>(*settings_->max_tokens - place_.tokens) / tokens;
  if (settings_->max_steps) {
    const int64_t in_step = settings_->examples_in_step(std::llround(tokens / examples));
    rounds = std::min(rounds, static_cast<double>(*settings_->max_steps) * static_cast<double>(in_step) / examples);
  }
  require<UsageError>(rounds <= kMostRounds || rounds * examples <= kAlwaysAllowed,
                      "this run would go through its data ", fixed(rounds, 0),
                      " times, and the limit for one that counts tokens is ", kMostRounds,
                      ". Lower --max-tokens or --epochs.");
}

int64_t Feed::last_step() const {
  if (settings_->max_steps && !settings_->max_tokens) return *settings_->max_steps;
  if (const std::optional<int64_t> left = draws_left(); left && settings_->batch_tokens.empty()) {
    return place_.step + (*left > 0 ? ceil_div(*left, settings_->batch_size) : *left / settings_->batch_size);
  }
  require_sane_length();
  Feed rest = *this;
  while (!rest.has_ended()) rest.next();
  return rest.step();
}

std::vector<int64_t> Feed::draw_batch() {
  const bool in_tokens = !settings_->batch_tokens.empty();
  const int64_t most = std::min(in_tokens ? INT64_MAX : settings_->batch_size, draws_left().value_or(INT64_MAX));
  double room = in_tokens ? values_at(settings_->batch_tokens, place_.tokens).front() : HUGE_VAL;
  const std::vector<double> of_sources = blend_ ? shares() : std::vector<double>();
  std::vector<int64_t> examples;
  for (; std::ssize(examples) < most; ++place_.draws) {
    int64_t example = epochs_ ? epochs_->at(place_.draws) : 0;
    if (blend_) example = blend_->peek(of_sources, counts_);
    const auto tokens = static_cast<double>(dataset_->tokens_of_example(example));
    if (tokens > room && !examples.empty()) break;
    room -= tokens;
    if (blend_) blend_->take(example, of_sources, settings_->token_weights.empty() ? 1 : tokens);
    ++counts_[example];
    examples.push_back(example);
  }
  return examples;
}

void Feed::count_tokens(int64_t example) {
  place_.tokens += dataset_->tokens_of_example(example);
  tokens_by_shard_[dataset_->shard_of(example)] += dataset_->tokens_of_example(example);
}

std::vector<int64_t> Feed::next() {
  std::vector<int64_t> examples = draw_batch();
  for (const int64_t example : examples) count_tokens(example);
  ++place_.step;
  return examples;
}

void Feed::skip() { draw_batch(); }

}  // namespace gloam
