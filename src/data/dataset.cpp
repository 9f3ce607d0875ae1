#include "data/dataset.h"

#include <cmath>
#include <limits>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "data/held_out.h"
#include "formats/checkpoint.h"

namespace gloam {
namespace {

// Text for pretraining, as opposed to an answer that needs its question.
bool is_all_labelled(const TokenStore::Row& row) { return row.labelled == row.length - 1; }

// A config that states none sets no limit.
int64_t context_of(const fs::path& model, const RopeChange& rope) {
  const Config config = text_config(with_rope(read_model_config(model), rope));
  const Json& context = config.value("max_position_embeddings");
  config.check(context.is_null() || (context.is_number() && context > 1), "max_position_embeddings is ",
               excerpt(context), ", but must be a number above 1.");
  constexpr double kLongestRow = std::numeric_limits<int32_t>::max();
  return static_cast<int64_t>(context.is_null() ? kLongestRow : std::min(context.get<double>(), kLongestRow));
}

// The worker names a kind of example by an objective that learns from it.
Json worker_options(const DataSettings& settings) {
  Json options = settings.text_options;
  if (settings.example == Example::kPair) options["objective"] = "dpo";
  if (settings.example == Example::kVerdict) options["objective"] = "kto";
  if (settings.example == Example::kPrompt) options["objective"] = "grpo";
  return options;
}

}  // namespace

// What became of one source's rows.
struct Dataset::Census {
  int64_t rows = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t longest_row = 0;
  int64_t overlong = 0;
  int64_t overlong_texts = 0;
  int64_t windowed = 0;
  int64_t unlabelled = 0;
  int64_t labels_cut_off = 0;
  int64_t answers_cut_off = 0;  // of examples that are dropped for it
};

DataSettings DataSettings::applied_to(const fs::path& source) const {
  DataSettings other = *this;
  other.sources = {source};
  other.use = use_as_eval_set(source, sources);
  other.weights.clear();
  other.held_out_share = 0;
  other.max_rows.reset();
  return other;
}

Dataset::Dataset(const DataSettings& settings, const fs::path& model, int64_t vocabulary, TextWorker& worker)
    : settings_(settings),
      most_(settings.max_length ? *settings.max_length
                                : context_of(model, settings.rope) - (example() == Example::kPrompt ? 1 : 0)),
      window_(settings.max_length.value_or(std::min(most_, DataSettings::kUsualLength))) {
  TokenCache cache({model, vocabulary, worker_options(settings), settings.processes}, worker);
  for (size_t source = 0; source < settings.sources.size(); ++source) add_source(source, cache, worker);
  for (std::set<uint64_t> taken; Shard& file : files_) {
    while (!taken.insert(file.fingerprint).second) ++file.fingerprint;
  }
  require(size() > 0, "no sample is left: all are longer than ", describe_limit(), ". Raise --max-length",
          example() == Example::kDemonstration ? ", or use --overlong truncate." : ".");
  if (settings.held_out_share > 0) set_share_aside();
  measure();
}

void Dataset::add_source(size_t source, TokenCache& cache, TextWorker& worker) {
  const size_t first_file = files_.size();
  Source own{settings_.sources[source], {}};
  double rows = 0;
  int64_t room = settings_.max_rows.value_or(INT64_MAX);
  for (DataFile& data : find_data_files(settings_.sources[source], worker, settings_.use)) {
    if (room <= 0) break;
    const TokenStore store = cache.tokens_of(data, settings_.max_rows ? room : INT64_MAX);
    for (const std::string& note : store.notes()) log::warning(data.path.string(), ": ", note);
    require(!store.rows().empty(), data.path.string(), " has no rows.");
    require(store.rows().size() < INT32_MAX, data.path.string(),
            " has more than 2^31 rows, which is the limit. Split it.");
    const uint64_t name =
        derive(0, (data.path.has_filename() ? data.path : data.path.parent_path()).filename().native());
    files_.push_back({std::make_shared<const DataFile>(std::move(data)), source, store, store.fingerprint(), name});
    fingerprint_ = derive(fingerprint_, store.fingerprint());
    // A Megatron corpus comes whole, and one row of another file may have made several samples.
    const auto end = std::ranges::partition_point(
        store.rows(), [room](const TokenStore::Row& row) { return row.place.number <= room; });
    files_.back().rows = static_cast<int32_t>(end - store.rows().begin());
    rows += files_.back().rows;
    room -= store.rows().back().place.number;
  }
  while (std::ranges::count(sources_, own.name, &Source::name) > 0) own.name += "'";
  sources_.push_back(own);

  Census census;
  for (auto file = static_cast<int32_t>(first_file); file < std::ssize(files_); ++file) {
    files_[file].gives_tails = settings_.holds_out_tails && rows * settings_.held_out_share < 1;
    for (int32_t row = 0; row < files_[file].rows; row += static_cast<int32_t>(samples_per_example())) {
      example() == Example::kDemonstration ? add_row({row, file}, census) : add_example({row, file}, census);
    }
  }
  report(settings_.sources[source], census);
}

// It may be cut anywhere.
bool Dataset::is_text(const TokenStore::Row& row) const {
  return example() == Example::kDemonstration && settings_.text_windows && row.length > 1 && is_all_labelled(row);
}

// The tokens at a row's end that are held out. No --max-length changes them, so that all phases hold out the same.
int64_t Dataset::tail_of(const Entry& entry) const {
  constexpr double kShortestTail = 16;
  const TokenStore::Row& row = row_of(entry);
  const double tail = settings_.held_out_share * (row.length - 1);
  return files_[entry.file].gives_tails && is_text(row) && tail >= kShortestTail ? std::llround(tail) : 0;
}

std::string Dataset::describe_limit() const {
  if (settings_.max_length) return concat("--max-length ", most_);
  return concat(
      example() == Example::kPrompt ? "the longest prompt that the model can answer, " : "the model's context of ",
      most_);
}

void Dataset::refuse_overlong(const Entry& entry) const {
  const TokenStore::Row& row = row_of(entry);
  const bool is_text = example() == Example::kDemonstration && is_all_labelled(row);
  fail(origin_of(entry), ": the sample has ", row.length, " tokens, more than ", describe_limit(),
       ". Raise --max-length, or use ", is_text ? "--text-windows, or " : "",
       example() == Example::kPrompt ? "--overlong drop." : "--overlong truncate or drop.");
}

// The samples of a pair stay or go together, and every answer must keep a label, since its loss is a sum or a mean.
void Dataset::add_example(Entry first, Census& census) {
  std::vector<Entry> sides;
  int64_t longest = 0;
  bool keeps_answers = true;
  for (Entry side = first; side.row < first.row + samples_per_example(); ++side.row) {
    const TokenStore::Row& row = row_of(sides.emplace_back(side));
    if (row.length > most_ && settings_.overlong == Overlong::kError) refuse_overlong(side);
    if (row.labelled == 0 && example() != Example::kPrompt) {
      fail(origin_of(side), ": an answer has no token that carries loss. Give it one, or take the row out.");
    }
    longest = std::max<int64_t>(longest, row.length);
    keeps_answers = keeps_answers && row.first_labelled < most_;
  }
  ++census.rows;
  if (longest > most_) {
    ++census.overlong;
    census.longest_row = std::max(census.longest_row, longest);
    if (settings_.overlong == Overlong::kDrop) return;
    census.answers_cut_off += keeps_answers ? 0 : 1;
    if (!keeps_answers) return;
  }
  ++census.samples;
  for (Entry side : sides) {
    side.length = static_cast<int32_t>(std::min<int64_t>(row_of(side).length, most_));
    census.tokens += entries_.emplace_back(side).length;
  }
}

// Nothing predicts a window's first token, so that is the last of the window before.
void Dataset::add_windows(std::vector<Entry>& entries, Entry entry, Range tokens, Census& census) const {
  for (const Range predicting : pieces({tokens.begin, tokens.end - 1}, window_ - 1)) {
    entry.start = static_cast<int32_t>(predicting.begin);
    entry.length = static_cast<int32_t>(predicting.size() + 1);
    entries.push_back(entry);
    ++census.samples;
    census.tokens += entry.length;
  }
}

void Dataset::add_row(Entry entry, Census& census) {
  const TokenStore::Row& row = row_of(entry);
  ++census.rows;
  if (is_text(row)) {
    const int64_t cut = row.length - tail_of(entry);
    add_windows(entries_, entry, {0, cut}, census);
    add_windows(set_aside_, entry, {cut - 1, row.length}, census);
    census.windowed += row.length > window_ ? 1 : 0;
    return;
  }
  if (row.length > most_) {
    if (settings_.overlong == Overlong::kError) refuse_overlong(entry);
    ++census.overlong;
    census.overlong_texts += is_all_labelled(row) ? 1 : 0;
    census.longest_row = std::max<int64_t>(census.longest_row, row.length);
    if (settings_.overlong == Overlong::kDrop) return;
  }
  entry.length = static_cast<int32_t>(std::min<int64_t>(row.length, most_));
  entries_.push_back(entry);
  ++census.samples;
  census.tokens += entry.length;
  if (row.first_labelled < entry.length) return;
  ++census.unlabelled;
  census.labels_cut_off += row.labelled > 0 ? 1 : 0;
}

void Dataset::report(const fs::path& source, const Census& census) const {
  log::info(source.string(), ": ", counted(census.samples, noun_of(example())), ", ", counted(census.tokens, "token"),
            census.windowed > 0 ? concat("; ", counted(census.windowed, "long text"), " cut into windows of ", window_,
                                         " tokens, which --max-length sets")
                                : "");
  const auto share_of_rows = [&](int64_t count) {
    return concat(source.string(), ": ", grouped_digits(count), " of ", counted(census.rows, noun_of(example())), " (",
                  fixed(100.0 * static_cast<double>(count) / static_cast<double>(census.rows), 1), "%)");
  };
  if (census.overlong > 0) {
    log::warning(share_of_rows(census.overlong), settings_.overlong == Overlong::kDrop ? " dropped" : " truncated",
                 " for being longer than ", describe_limit(), ". The longest has ", census.longest_row, " tokens.",
                 census.overlong_texts > 0 ? " --text-windows keeps all of a long text." : "");
  }
  if (census.answers_cut_off > 0) {
    log::warning(share_of_rows(census.answers_cut_off), " dropped, since truncating left nothing of an answer.");
  }
  if (census.unlabelled > 0) {
    log::warning(
        share_of_rows(census.unlabelled), " without a token that carries loss",
        census.labels_cut_off > 0 ? concat(", ", census.labels_cut_off, " of them because they were cut.") : ".");
  }
}

// The samples of one row share their text, and so stay together. Any tails have been set aside already.
void Dataset::set_share_aside() {
  std::vector<HeldOutRows> rows;
  rows.reserve(files_.size());
  if (!set_aside_.empty()) fingerprint_ = derive(fingerprint_, "tails");
  for (const Entry& tail : set_aside_) files_[tail.file].split = 1;
  for (Shard& file : files_) {
    // A folder's name may be spelled with a slash after it.
    rows.emplace_back(file.data->documents.empty() ? file.data->path : "documents", settings_.held_out_share);
    fingerprint_ = derive(fingerprint_, rows.back().start);  // under another name, other rows are held out
    file.split = derive(derive(file.split, rows.back().start), rows.back().below);
  }
  const auto is_held_out = [&](const Entry& entry) {
    return tail_of(entry) == 0 && rows[entry.file].include(row_of(entry).place.number);
  };
  std::ranges::copy_if(entries_, std::back_inserter(set_aside_), is_held_out);
  std::erase_if(entries_, is_held_out);
  std::ranges::stable_sort(set_aside_, {}, [](const Entry& entry) { return std::pair(entry.file, entry.row); });
  require(!entries_.empty() && !set_aside_.empty(), "--eval-share ", settings_.held_out_share, " leaves no sample to ",
          entries_.empty() ? "train" : "evaluate", " on. Change it, or use more data.");
  log::info("--eval-share holds out ", counted(std::ssize(set_aside_) / samples_per_example(), noun_of(example())),
            settings_.wants_held_out ? ", and only those are used." : ".");
  if (settings_.wants_held_out) std::swap(entries_, set_aside_);
}

void Dataset::measure() {
  longest_ = 0;
  for (const Entry& entry : entries_) longest_ = std::max<int64_t>(longest_, entry.length);
  for (Source& source : sources_) source.examples = {examples(), 0};
  int64_t example = 0;
  for (size_t index = 0; index < files_.size(); ++index) {
    const int64_t first = example;
    while (example < examples() && shard_of(example) == index) ++example;
    files_[index].examples = {first, example};
    Range& of_source = sources_[files_[index].source].examples;
    of_source = {std::min(of_source.begin, first), example};
  }
}

Dataset Dataset::held_out() const {
  Dataset other = *this;
  other.entries_ = std::exchange(other.set_aside_, {});
  other.measure();
  return other;
}

Sample Dataset::sample(int64_t index) const {
  const Entry entry = entries_.at(index);
  return files_[entry.file].store.sample(entry.row, Range{0, entry.length}.shifted(entry.start));
}

int64_t Dataset::tokens_of_example(int64_t example) const {
  const int64_t first = example * samples_per_example();
  return length(first) + (samples_per_example() > 1 ? length(first + 1) : 0);
}

// A row's last token predicts nothing, and is not counted.
std::vector<Range> Dataset::spans_of(const Shard& shard) const {
  std::vector<Range> spans;
  spans.reserve(shard.examples.size());
  int64_t start = 0;
  for (int32_t number = 0; const TokenStore::Row& row : shard.store.rows()) {
    const Range whole{start, start + std::max(row.length - 1, 1)};
    while (std::ssize(spans) < shard.examples.size()) {
      const Entry& entry = entries_[(shard.examples.begin + std::ssize(spans)) * samples_per_example()];
      if (entry.row != number) break;
      spans.push_back(is_text(row) ? Range{0, entry.length - 1}.shifted(start + entry.start) : whole);
    }
    start = whole.end;
    ++number;
  }
  return spans;
}

std::vector<Sample> Dataset::samples_of(std::span<const int64_t> examples) const {
  std::vector<Sample> samples;
  for (const int64_t example : examples) {
    for (int64_t side = 0; side < samples_per_example(); ++side) {
      samples.push_back(sample(example * samples_per_example() + side));
    }
  }
  return samples;
}

int64_t Dataset::labelled(int64_t index) const {
  const TokenStore::Row& row = row_of(entries_[index]);
  if (is_all_labelled(row)) return length(index) - 1;
  return length(index) == row.length ? row.labelled : sample(index).labelled();
}

bool Dataset::has_labels() const {
  return example() == Example::kPrompt || std::ranges::any_of(entries_, [&](const Entry& entry) {
           const TokenStore::Row& row = row_of(entry);
           return row.first_labelled < std::min<int64_t>(row.length, most_);
         });
}

Json Dataset::manners() const {
  const std::vector<MixturePart> mixture = parts();
  Json manners = Json::array();
  for (const Shard& file : files_) {
    if (file.store.manner().is_null()) continue;
    Json& manner = manners.emplace_back(file.store.manner());
    if (settings_.weights.empty()) continue;
    const auto& [samples, weight] = mixture[file.source];
    manner["reasoning_lead"] = manner["reasoning_lead"].get<double>() * weight / static_cast<double>(samples);
  }
  return manners;
}

std::string Dataset::origin(int64_t index) const { return origin_of(entries_.at(index)); }

std::string Dataset::origin_of(const Entry& entry) const {
  const DataFile& data = *files_[entry.file].data;
  const RowPlace place = row_of(entry).place;
  return data.documents.empty() ? place.in(data.path) : data.documents.at(place.line - 1);
}

std::vector<MixturePart> Dataset::parts() const {
  if (settings_.weights.empty()) return {{examples(), 1}};
  std::vector<MixturePart> parts;
  parts.reserve(settings_.weights.size());
  for (const Source& source : sources_) {
    require(!source.examples.empty(), source.name,
            " has no sample left to train on, so it cannot have its share of --dataset-weights.");
    parts.push_back({source.examples.size(), settings_.weights[parts.size()]});
  }
  return parts;
}

}  // namespace gloam
