#include "arch/cuda/compiler/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "base/environment.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

constexpr off_t most_bytes = off_t{1} << 28;

// Returns "" if the environment names no folder.
std::string cache_folder() {
  if (const auto chosen = environment_text("REGARD_CACHE_DIR"); !chosen.empty()) return std::string(chosen);
  if (const auto all = environment_text("XDG_CACHE_HOME"); all.starts_with('/'))
    return sentence(all, "/regard");
  const auto home = environment_text("HOME");
  return home.empty() ? "" : sentence(home, "/.cache/regard");
}

void make_folders(const std::string& folder) {
  for (size_t end = 0; end != std::string::npos;) {
    end = folder.find('/', end + 1);
    mkdir(folder.substr(0, end).c_str(), S_IRWXU);
  }
}

// The file holds code that will run, so one that another user could have written is read as empty.
std::string read_own_file(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return "";
  struct stat status{};
  const bool is_own = fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
                      (status.st_mode & (S_IWGRP | S_IWOTH)) == 0 && status.st_size <= most_bytes;
  std::string bytes(is_own ? status.st_size : 0, '\0');
  if (read(file, bytes.data(), bytes.size()) != std::ssize(bytes)) bytes.clear();
  close(file);
  return bytes;
}

// Other processes see the whole file or none of it.
void replace_file(const std::string& path, std::string_view bytes) {
  std::string draft = path + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool written = write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (close(file) != 0 || !written || std::rename(draft.c_str(), path.c_str()) != 0) unlink(draft.c_str());
}

// A file's contents. They include the whole key, since two keys may hash to the same name.
std::string file_for(std::string_view key, std::string_view value) {
  return sentence(key, '\0', checksum_of(value), '\0', value);
}

}  // namespace

// FNV-1a.
uint64_t checksum_of(std::string_view bytes) {
  uint64_t sum = 0xCBF29CE484222325;
  for (const char byte : bytes) sum = (sum ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return sum;
}

std::string cached_on_disk(std::string_view key, const std::function<std::string()>& make) {
  const std::string folder = cache_folder();
  if (folder.empty()) return make();
  const std::string path = sentence(folder, '/', checksum_of(key), ".kernel");
  const std::string file = read_own_file(path);
  std::string value = file.substr(file.find('\0', key.size() + 1) + 1);
  if (file == file_for(key, value)) return value;

  value = make();
  make_folders(folder);
  replace_file(path, file_for(key, value));
  return value;
}

}  // namespace regard::cuda
