#include "tasks/index_search.h"

#include <iomanip>

#include "cli/commands.h"
#include "cli/settings.h"

namespace gloam::cli {
namespace {

std::string for_shell(const std::string& word) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("_-./", c) != nullptr; };
  return std::ranges::all_of(word, is_plain) ? word : concat("'", join(split(word, '\''), R"('\'')"), "'");
}

std::string export_command(const JobSettings& job, const std::string& pattern) {
  std::string command = "gloam export --model " + for_shell(job.sources.model);
  if (job.sources.adapter) command += " --adapter " + for_shell(*job.sources.adapter);
  if (job.model.layers) command += concat(" --layers ", *job.model.layers);
  return concat(command, " --index-pattern ", pattern, " --output-dir pruned");
}

}  // namespace

void run_index_search(const Options& options, World& world) {
  const JobSettings job = job_settings(options);
  const std::vector<SearchRound> rounds =
      search_index_pattern(job, options.get<int64_t>("keep"), options.get<int64_t>("search-samples"), world);
  Json curve = Json::array();
  std::string table = "indexers      loss   uniform  pattern\n";
  for (const auto& [indexers, searched, uniform] : rounds) {
    curve.push_back({{"indexers", indexers},
                     {"pattern", searched.pattern},
                     {"loss", searched.loss},
                     {"uniform_pattern", uniform.pattern},
                     {"uniform_loss", uniform.loss}});
    table += concat(std::setw(8), indexers, std::setw(10), fixed(searched.loss, 5), std::setw(10),
                    fixed(uniform.loss, 5), "  ", searched.pattern, "\n");
  }
  const ScoredPattern& found = rounds.back().searched;
  const std::string command = export_command(job, found.pattern);
  print_result(options, world,
               {{"pattern", found.pattern}, {"loss", found.loss}, {"rounds", curve}, {"command", command}},
               concat(table, "\nTo apply it:\n  ", command));
}

}  // namespace gloam::cli
