"""llama.cpp's GGUF files, read as the checkpoints that they were converted from.

| File | Holds |
|---|---|
| `locate.py` | which file a path or a hub name means |
| `header.py` | the metadata and the table of tensors, with every size checked |
| `blocks.py` | the quantised types |
| `architectures.py` | the metadata as `config.json` |
| `vocabulary.py` | the metadata as the tokenizer's files |
| `tensors.py` | the tensors in transformers' names and order |
| `checkpoint.py` | all of those as one `Checkpoint` |
"""
