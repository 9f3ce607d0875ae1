#include "data/place.h"

#include <ranges>
#include <set>

#include "base/log.h"

namespace gloam {

// Windows of another length overlap the earlier ones in part. Each goes by the token in its middle.
std::vector<int32_t> DataPlace::counts_in(const Dataset& dataset) const {
  std::vector<int32_t> counts(dataset.examples());
  for (const Dataset::Shard& shard : dataset.shards()) {
    if (!files.contains(shard.fingerprint)) continue;
    const std::vector<FilePlace::Seen>& seen = files.at(shard.fingerprint).seen;
    for (int64_t example = shard.examples.begin; const Range span : dataset.spans_of(shard)) {
      const int64_t middle = span.begin + span.size() / 2;
      const auto around =
          std::ranges::upper_bound(seen, middle, {}, [](const FilePlace::Seen& each) { return each.span.end; });
      counts[example++] =
          around != seen.end() && around->span.contains(middle) ? static_cast<int32_t>(around->times) : 0;
    }
  }
  for (const Dataset::Source& source : dataset.sources()) {
    const std::span<int32_t> own = std::span(counts).subspan(source.examples.begin, source.examples.size());
    const int32_t least = own.empty() ? 0 : std::ranges::max(own) - 1;
    for (int32_t& count : own) count = std::max(count, least);
  }
  return counts;
}

void DataPlace::record(const Dataset& dataset, std::span<const int32_t> counts,
                       std::span<const int64_t> tokens_by_shard) {
  for (size_t index = 0; const Dataset::Shard& shard : dataset.shards()) {
    FilePlace& file = files[shard.fingerprint] = {{}, tokens_by_shard[index++], shard.name, shard.split};
    for (int64_t example = shard.examples.begin; const Range span : dataset.spans_of(shard)) {
      const int64_t times = counts[example++];
      if (times == 0) continue;
      if (file.seen.empty() || file.seen.back().span.end < span.begin || file.seen.back().times != times) {
        file.seen.push_back({span, times});
      }
      file.seen.back().span.end = span.end;
    }
  }
}

void DataPlace::compare_with(const Dataset& dataset) const {
  std::set<uint64_t> names;
  for (const FilePlace& file : std::views::values(files)) names.insert(file.name);
  std::vector<std::string> changed;
  std::vector<std::string> split_anew;
  for (const Dataset::Shard& shard : dataset.shards()) {
    const auto earlier = files.find(shard.fingerprint);
    if (earlier == files.end() && names.contains(shard.name)) changed.push_back(shard.data->path);
    if (earlier == files.end() || earlier->second.split == 0 || earlier->second.split == shard.split) continue;
    require(
        earlier->second.name == shard.name || shard.split == 0, shard.data->path.string(),
        " had another name in an earlier phase. --eval-share goes by the name, so this run would train on what that "
        "one held out. Give the file its name back.");
    split_anew.push_back(shard.data->path);
  }
  if (!changed.empty()) {
    log::warning(list_some(changed),
                 ": an earlier phase had other tokens under this name. These count as unseen, and "
                 "what that phase held out may now be trained on.");
  }
  if (!split_anew.empty()) {
    log::warning(list_some(split_anew),
                 ": the held-out share is not that of an earlier phase, so their losses do not compare.");
  }
}

}  // namespace gloam
