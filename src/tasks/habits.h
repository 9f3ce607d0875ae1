// A model learns the habits of its conversations: the tokens that end a turn, the template's variables, and whether it
// reasons before it answers. Its saved files must say so, or it would be prompted and stopped in another way.
#pragma once

#include "weights/sources.h"

namespace gloam {

// `options` are the worker's, and `manners` are the dataset's: see python/gloam_worker/habits.py.
TextFiles text_as_taught(const Folders& folders, const Json& options, const Json& manners, TextWorker& worker);

// Other trainers save an adapter's template and tokenizer, but do not make its generation stop where they end a turn.
TextFiles text_as_merged(const Folders& folders, TextWorker& worker);

}  // namespace gloam
