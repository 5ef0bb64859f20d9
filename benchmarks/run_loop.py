"""The loop that a user of llama-cpp-python would write in place of a pipeline."""

import csv
import json
import sys

from llama_cpp import Llama, LlamaGrammar

task = json.loads(sys.argv[1])
threads, grammar = task["threads"], None
model = Llama(
    task["model"],
    n_threads=threads,
    n_threads_batch=threads,
    flash_attn=task["flash"],
    verbose=False,
)
if choices := task.get("choices"):
    rule = "root ::= " + " | ".join(map(json.dumps, choices))
    grammar = LlamaGrammar.from_string(rule, verbose=False)
with open(task["input"], newline="") as rows, open(task["output"], "w") as output:
    for row in csv.DictReader(rows):
        answer = model.create_chat_completion(
            [{"role": "user", "content": task["instruction"] + row["text"]}],
            grammar=grammar,
            temperature=0,
            max_tokens=task["max_tokens"],
        )
        print(json.dumps(row | {"said": answer["choices"][0]["message"]["content"]}), file=output)
