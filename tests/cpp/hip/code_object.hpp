// Reads an AMD code object, as far as a loader must.
#pragma once

#include <elf.h>

#include <cstring>
#include <map>
#include <span>
#include <string>

namespace regard::stand_in {

struct CodeObject {
  unsigned machine = 0;                            // EF_AMDGPU_MACH, or 0 if it is no code object
  std::map<std::string, uint32_t> argument_bytes;  // by kernel

  explicit CodeObject(const void* image) {
    const auto* bytes = static_cast<const char*>(image);
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return;
    if (header.e_machine != EM_AMDGPU || header.e_type != ET_DYN) return;
    machine = header.e_flags & 0xFF;

    const std::span sections(reinterpret_cast<const Elf64_Shdr*>(bytes + header.e_shoff), header.e_shnum);
    for (const Elf64_Shdr& table : sections) {
      if (table.sh_type != SHT_DYNSYM) continue;
      const auto* symbols = reinterpret_cast<const Elf64_Sym*>(bytes + table.sh_offset);
      for (const Elf64_Sym& symbol : std::span(symbols, table.sh_size / sizeof(Elf64_Sym))) {
        const std::string name = bytes + sections[table.sh_link].sh_offset + symbol.st_name;
        if (!name.ends_with(".kd")) continue;
        // A kernel's descriptor begins with the sizes of its shared memory, scratch and arguments.
        const Elf64_Shdr& home = sections[symbol.st_shndx];
        const char* descriptor = bytes + home.sh_offset + (symbol.st_value - home.sh_addr);
        argument_bytes[name.substr(0, name.size() - 3)] = reinterpret_cast<const uint32_t*>(descriptor)[2];
      }
    }
  }
};

}  // namespace regard::stand_in
