#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/error.h"

namespace gloam {
namespace {

// Absolute, with links resolved and no trailing slash.
fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

fs::path hidden_sibling(const fs::path& path, std::string_view suffix) {
  const fs::path full = resolved(path);
  return full.parent_path() / concat(".", full.filename().string(), suffix);
}

fs::path created(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create --output-dir ", folder.string(), ": ", error.message());
  return folder;
}

}  // namespace

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  require_system(descriptor_ >= 0, "cannot open ", path_.string());
}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat status{};
  require_system(fstat(descriptor_, &status) == 0, "cannot read ", path_.string());
  return status.st_size;
}

void File::resize(int64_t size) const {
  require_system(ftruncate(descriptor_, size) == 0, "cannot write ", path_.string());
}

void File::write_at(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0 && errno == EFAULT) require_unchanged_mappings();  // the bytes lie in a page that is gone
    require_system(written > 0, "cannot write ", path_.string());
    bytes.remove_prefix(written);
    offset += written;
  }
}

void File::sync() const { require_system(fsync(descriptor_) == 0, "cannot write ", path_.string()); }

FolderLock::FolderLock(const fs::path& folder) : folder_(created(folder), O_RDONLY) {
  // A file system that has no locks is no reason to refuse the command.
  require(flock(folder_.descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
          "another gloam command is writing to ", folder.string(), ". Wait for it, or choose another --output-dir.");
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  if (!fs::is_directory(folder)) return {};
  std::vector<fs::path> entries(fs::directory_iterator(folder), {});
  std::ranges::sort(entries);
  return entries;
}

std::string read_file(const fs::path& path) {
  const File file(path, O_RDONLY);
  std::string content;
  std::array<char, 1U << 16U> buffer{};
  while (true) {
    const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size());
    if (count == 0) return content;
    require_system(count > 0, "cannot read ", path.string());
    content.append(buffer.data(), count);
  }
}

void write_file(const fs::path& path, std::string_view content) {
  const fs::path draft = staging_path(path);
  const File file(draft, O_WRONLY | O_CREAT | O_TRUNC);
  file.write_at(0, content);
  file.sync();
  fs::rename(draft, resolved(path));
}

fs::path staging_path(const fs::path& folder) { return hidden_sibling(folder, ".partial"); }

void begin_staging(const fs::path& folder) {
  fs::remove_all(staging_path(folder));
  fs::create_directories(staging_path(folder));
}

void publish(const fs::path& folder) {
  const fs::path staged = staging_path(folder);
  const fs::path target = resolved(folder);
  File(staged, O_RDONLY).sync();
  if (!fs::exists(target)) {
    fs::rename(staged, target);
  } else if (renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    fs::remove_all(staged);
  } else {  // Network file systems cannot exchange. The earlier folder survives until the new one has its name.
    const fs::path earlier = hidden_sibling(folder, ".replaced");
    fs::remove_all(earlier);
    fs::rename(target, earlier);
    fs::rename(staged, target);
    fs::remove_all(earlier);
  }
  File(target.parent_path(), O_RDONLY).sync();
}

bool lies_within(const fs::path& path, const fs::path& folder) {
  const fs::path inner = resolved(path);
  const fs::path outer = resolved(folder);
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

}  // namespace gloam
