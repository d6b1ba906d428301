"""Saved programs and arrays, which every later release must read.

`docs/saved-programs.md` lists the tensors of a program's file. In version 1, `program` is:

    {"name": TEXT, "parameters": [PARAMETER, ...], "results": PYTREE, "graph": GRAPH,
     "sizes": [SUM, ...], "types": [[DTYPE, [SIZE, ...]], ...],
     "sources": [[FILE, LINE, FUNCTION], ...],
     "output_names": [TEXT, ...], "random": {"seed": INTEGER | null}}

    PARAMETER  {"name": TEXT, "kind": KIND, "optional": BOOL, "donated": BOOL, "nest": PYTREE}
    PYTREE     as in `pytree_json.py`, with 0 for each leaf
    GRAPH      {"inputs": [#type, ...], "nodes": [NODE, ...], "outputs": [#value, ...],
                "guards": [GUARD, ...]}
    NODE       [OP, [#value, ...], [#type, ...], {NAME: VALUE, ...}, #source | null]
    GUARD      [SIZE, EXACT, ERROR, MESSAGE, #source | null]
    VALUE      null | BOOL | WORD | SIZE | [VALUE, ...] | {"float": TEXT} | {"dtype": DTYPE}
               | {"graph": GRAPH} | {"tensor": NAME, "type": #type}
    SIZE       INTEGER | {"size": #size}
    SUM        [[INTEGER, FACTOR, ...], ...]
    FACTOR     ["name", TEXT, LEAST, MOST | null, STEP] | ["floordiv" | "min" | "max", SUM, SUM]
               | ["pow2", SUM]

- `#type`, `#size` and `#source` count from 0 in those tables. A graph's values are numbered in
  order: its inputs, then each node's results. A node has its op, operands, result types, parameters
  and source line. If LINE is 0, FILE is a label, such as an ONNX node's name.
- Only an imported model has `output_names`, and only one with random ops has `random`. The last
  parameter of that is two uint64, which the program gives itself at each call: the seed, or a new
  one if that is null, and the number of the call since it was loaded.
- KIND is that of an `inspect.Parameter`, in lower case. A parameter with no "nest" was left at its
  default. The leaves are the graph's inputs and outputs in order, a dict's by sorted key unless it
  is "ordered".
- A guard requires its size to be 0 if EXACT, and else not negative. ERROR names a class such as
  `ShapeError`.
- A SUM's terms are products. A "name" is the named size divided by STEP, of which it is a multiple,
  and "pow2" is the least power of two that is not below its operand. A node with the parameter
  `defines` gives a name its operand's value.
- OP and its parameters are those of a definition in `legato/ops/`. A WORD has lower-case letters,
  digits, `_` and `-`; only a `message` is free text. The op `custom` has a `label`, a `body`, and a
  `launch` that is null or the fields of a `Kernel`.

New ops may come without a new version. An older release refuses them by name.
"""
