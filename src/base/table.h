#pragma once

#include <string>
#include <vector>

namespace gloam {

using TableRow = std::vector<std::string>;

// Indented lines with aligned columns. The first `text_columns` are set to the left, and the rest to the right.
std::string aligned_table(const std::vector<TableRow>& rows, size_t text_columns = 1);

}  // namespace gloam
