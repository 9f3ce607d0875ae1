"""Prints sums and differences of numbers up to 50 as JSON Lines, each once."""

import json
import random

problems = [(f"{a} + {b}", a + b) for a in range(2, 51) for b in range(1, a)]
problems += [(f"{a} - {b}", a - b) for a in range(2, 51) for b in range(1, a)]
for problem, result in random.Random(0).sample(problems, len(problems)):
    print(json.dumps({"system": "Be brief.", "question": f"What is {problem}?", "answer": str(result)}))
